from treecensus.cli.main import program

program()
