"""python -m dpvger COMMAND"""

from dpvger.cli import main

if __name__ == "__main__":
    main()
