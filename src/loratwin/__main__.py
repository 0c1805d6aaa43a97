from loratwin.cli import main

main()
