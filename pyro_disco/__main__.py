"""``python -m pyro_disco``"""

from pyro_disco.cli.main import main

if __name__ == "__main__":
    main()
