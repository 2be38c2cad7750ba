from bbpipe.cli import main

main()
