from sharpscape.cli.main import main

main()
