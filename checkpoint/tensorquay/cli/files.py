"""The commands `ls`, `cat`, `cp` and `rm`."""

import itertools
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import click

from tensorquay.cli.output import (
    human_size,
    json_option,
    print_json,
    print_table,
    printable,
    progress_bar,
)
from tensorquay_fs import Location, Stat, errors, gfile, locate
from tensorquay_fs.backend import MIB
from tensorquay_fs.gfile.operations import plan_copy
from tensorquay_fs.location import not_a_directory
from tensorquay_fs.transfer import listing, trees
from tensorquay_fs.transfer.copying import copy_files
from tensorquay_fs.transfer.read_ahead import BufferedFile

T = TypeVar("T")

_SLASHES = ("/", os.sep)
_recursive = click.option("-r", "-R", "--recursive", is_flag=True, help="Include directories.")


def _expand(urls: Sequence[str]) -> list[str]:
    """Expand the patterns that a shell cannot. A name that exists is never taken for one."""
    found = []
    for url in urls:
        is_pattern = any(mark in url for mark in "*?[") and not gfile.exists(url)
        matches = gfile.glob(url) if is_pattern else []
        if url.endswith(_SLASHES):  # As in a shell, and unlike in `gfile`, it means a directory.
            matches = list(itertools.compress(matches, _on_each(gfile.isdir, matches)))
            if (named := locate(url).find()) and not named.is_directory:
                raise not_a_directory(url)
        found += matches or [url]
    return found


def _on_each(request: Callable[[str], T], urls: Sequence[str]) -> list[T]:
    return listing.map_requests(request, urls, locate(urls[0])) if urls else []


@click.command()
@click.argument("urls", nargs=-1)
@click.option("-l", "--long", is_flag=True, help="Show sizes and times too.")
@_recursive
@json_option
def ls(urls: Sequence[str], long: bool, recursive: bool, as_json: bool) -> None:
    """List directories, files, or what matches a pattern."""
    contents = listing.list_tree if recursive else Location.children

    def describe(url: str) -> list[tuple[str, Stat]]:
        location = locate(url)
        stats = listing.list_or_describe(location, contents)
        return sorted(((location.at(stat.path).url, stat) for stat in stats), key=lambda e: e[0])

    listings = _on_each(describe, _expand(urls or [os.curdir]))
    entries = list(itertools.chain.from_iterable(listings))
    if as_json:
        print_json(
            [
                {
                    "url": url,
                    "size": stat.size,
                    "modified": _modified(stat),
                    "is_directory": stat.is_directory,
                }
                for url, stat in entries
            ]
        )
        return
    names = [url + "/" * stat.is_directory for url, stat in entries]
    if long:
        rows = [
            ("" if stat.is_directory else human_size(stat.size), _modified(stat) or "", name)
            for name, (_, stat) in zip(names, entries, strict=True)
        ]
        print_table(("size", "modified", "name"), rows)
    elif names:
        click.echo("\n".join(map(printable, names)))


def _modified(stat: Stat) -> str | None:
    if not stat.mtime_ns:
        return None
    return datetime.fromtimestamp(stat.mtime_ns // 10**9, UTC).isoformat()


@click.command()
@click.argument("urls", nargs=-1, required=True)
def cat(urls: Sequence[str]) -> None:
    """Write files to standard output."""
    for url in _expand(urls):
        with BufferedFile(locate(url)) as file:
            shutil.copyfileobj(file, sys.stdout.buffer, MIB)
    sys.stdout.buffer.flush()


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@_recursive
@click.option("-n", "--no-clobber", is_flag=True, help="Fail rather than replace a file.")
def cp(sources: Sequence[str], target: str, recursive: bool, no_clobber: bool) -> None:
    """Copy files and directories, between any two stores.

    If TARGET is a directory, or ends in a slash, the sources go inside it. A source that ends in
    "/." stands for what is in it.
    """
    sources, destination = _expand(sources), locate(target)
    inside = target.endswith(_SLASHES) or gfile.isdir(destination)
    if len(sources) > 1 and not inside:
        raise errors.InvalidArgumentError(
            f"{target!r} is not a directory; to make it for several sources, end it with a slash"
        )
    pairs = [(locate(url), _place(url, destination) if inside else destination) for url in sources]
    named = [copy for _, copy in pairs if copy != destination]
    if len(set(named)) < len(named):
        raise errors.InvalidArgumentError("two of the sources have the same name")
    stats = listing.map_requests(Location.stat, [source for source, _ in pairs], pairs[0][0])
    files = [(*pair, x) for pair, x in zip(pairs, stats, strict=True) if not x.is_directory]
    directories = [pair for pair, stat in zip(pairs, stats, strict=True) if stat.is_directory]
    if directories and not recursive:
        raise errors.InvalidArgumentError(f"{directories[0][0].url!r} is a directory: add -r")
    with progress_bar("copying"):
        if inside:
            destination.make_directories()
        for source, copy in directories:
            gfile.copytree(source, copy, overwrite=not no_clobber)
        copies = listing.map_requests(
            lambda file: plan_copy(*file[:2], not no_clobber, file[2]), files, destination
        )
        for _, from_one_store in itertools.groupby(copies, lambda copy: copy.source.backend):
            copy_files(list(from_one_store))


def _place(source: str, directory: Location) -> Location:
    name = locate(source).name
    contents = source.endswith("/.") or name in ("", os.curdir, os.pardir)
    return directory if contents else trees.child(directory, name)


@click.command()
@click.argument("urls", nargs=-1, required=True)
@_recursive
@click.option("-f", "--force", is_flag=True, help="Ignore what is not there.")
def rm(urls: Sequence[str], recursive: bool, force: bool) -> None:
    """Delete files and directories. Links are deleted, not followed."""

    def delete(remove: Callable[[str], None], url: str) -> None:
        try:
            remove(url)
        except errors.NotFoundError:
            if not force:
                raise
        except errors.FailedPreconditionError:
            if recursive or not gfile.isdir(url):
                raise
            raise errors.InvalidArgumentError(f"{url!r} is a directory: add -r") from None

    urls = _expand(urls)
    as_trees = set(urls) if recursive else set()
    if len(as_trees) > 1:  # For a single one, `rmtree` finds out sooner what it is.
        as_trees = set(itertools.compress(urls, _on_each(gfile.isdir, urls)))
    for are_trees, run in itertools.groupby(urls, as_trees.__contains__):
        if are_trees:  # In order, as one may hold what comes after it.
            for url in run:
                delete(gfile.rmtree, url)
        else:
            _on_each(partial(delete, gfile.remove), list(run))
