"""Starts the `vaikit` command."""

import signal


def main() -> None:
    # Before and after a subcommand runs there is nothing to tidy up, so Ctrl-C may end the process with no traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from vaikit import cli

    cli.main(prog_name="vaikit")


if __name__ == "__main__":
    main()
