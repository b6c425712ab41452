from tegula.cli import main

main()
