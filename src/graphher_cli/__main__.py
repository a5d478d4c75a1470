from graphher_cli.cli.main import main

main()
