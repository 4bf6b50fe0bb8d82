"""Connected components of linked names, by union-find."""

from collections import defaultdict
from collections.abc import Iterable, Sequence


def merge_linked_names(links: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each name in `links` to the smallest name of its connected component."""
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for link in links:
        smaller_root, larger_root = sorted(map(find_root, link))
        parents[larger_root] = smaller_root
    return {name: find_root(name) for name in parents}


def merge_sets(name_sets: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return the sorted unions of the `name_sets` that overlap, without those of a single name."""
    links = ((names[0], name) for names in name_sets for name in names if name != names[0])
    components = defaultdict(list)
    for name, root in sorted(merge_linked_names(links).items()):
        components[root].append(name)
    return list(components.values())
