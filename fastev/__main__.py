"""`python -m fastev bench` and `python -m fastev run`."""

import argparse
import sys


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fastev",
        description="bench: measure fastev beside its peers. "
        "run: run a script with fastev in place of torch's and tensorboardX's writers.",
    )
    parser.add_argument("command", choices=["bench", "run"])
    if parser.parse_args(argv[:1]).command == "run":
        from fastev.cli.run import run

        run(argv[1:])
    else:
        from fastev.cli.bench import bench

        bench(argv[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
