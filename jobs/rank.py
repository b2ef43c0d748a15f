import sys

from recsys_spark.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rank", *sys.argv[1:]]))
