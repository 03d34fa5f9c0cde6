from mindling.cli import main

main()
