from kvxfer.cli import main

main()
