from ptq.cli import main

main(prog_name="ptq")
