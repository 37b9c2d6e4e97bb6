from rlfeed.cli.app import main

main()
