from fhjax.cli import main

main()
