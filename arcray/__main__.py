from arcray.cli import main

main()
