from vaikit.cli import main

main(prog_name="vaikit")
