from kvactors.cli import main

main()
