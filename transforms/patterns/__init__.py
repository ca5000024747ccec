"""Pattern matching finds the operators that exporters write as several nodes."""
