"""`staffel image`: builds the Apptainer image that the ranks run in, or adds packages to one."""

import os
from pathlib import Path

import click

from staffel.cli.display.output import Command, command_line, json_option, print_json, say
from staffel.cluster.container.image import Base, Builder, check_packages
from staffel.errors import InputError


@click.group()
def image() -> None:
    """Make the Apptainer image that the ranks run in."""


@image.command(cls=Command)
@click.argument("target", metavar="IMAGE.sif", type=click.Path(path_type=Path))
@click.option("--base", help="The image to start from, in a registry or local. Default: NVIDIA's PyTorch image.")
@click.option("--cpu", is_flag=True, help="Start from a bare Debian, to train on CPUs. Needs debootstrap.")
@click.option("--no-build", is_flag=True, help="Leave the base as it is, and install the additions beside it.")
@click.option(
    "--eval", "with_eval", is_flag=True, help="Add lm-evaluation-harness, which an image for GPUs always gets."
)
@click.option("--force", is_flag=True, help="Rebuild an existing image. Runs that use it will see the change.")
@click.option("--overwrite", is_flag=True, help="Replace packages that are not Staffel's, and with a base the image.")
@click.option(
    "--cache", type=click.Path(path_type=Path), help="The download cache. Default: beside the image, never in $HOME."
)
@json_option
def build(
    target: Path,
    base: str | None,
    cpu: bool,
    no_build: bool,
    with_eval: bool,
    force: bool,
    overwrite: bool,
    cache: Path | None,
    as_json: bool,
) -> None:
    """Build an image. An existing one is left as it is, and the packages that it lacks go beside it."""
    target = target.absolute()
    if cpu and base:
        raise InputError("--cpu is a base of its own. Leave out one of --cpu and --base.")
    is_new = force or bool(base or cpu) or not target.exists()
    if is_new and os.path.lexists(target) and not (force or overwrite):
        raise InputError(f"{target} exists. Name another, or replace it with --overwrite or --force.")
    if not overwrite:
        check_packages(target)
    base_image = Base.named("debootstrap" if cpu else base)
    if base_image.bootstrap == "localimage" and Path(base_image.name).resolve() == target.resolve():
        raise InputError(f"{target} cannot be its own base. Leave out --base and --force to add to it.")
    builder, packages = Builder(target, cache and cache.absolute(), with_eval=with_eval), None
    if is_new and not no_build and builder.may_build():
        builder.build(base_image)
    else:
        if is_new:
            builder.take(base_image)
        packages = builder.add_packages()
        say(f"The additions are in {packages}. Keep that beside the image.")
    say(f"{target} is ready. To use it from now on: {command_line('site', 'setup', '--image', target)}")
    if as_json:
        print_json({"image": str(target), "packages": packages and str(packages)})
