"""This package finds which roundings harm a model's outputs, and the cheapest way to buy that accuracy back."""
