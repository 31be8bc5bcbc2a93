"""Names of files, classes and columns: as valid text, and told apart as a person would."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from amm_jax.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_PART = re.compile(
    r"(train(ing)?|val(id|idation)?|test(ing)?|eval(uation)?|dev|holdout|heldout|pred|extra)"
    r"(set|data|images)?"
)
_SHARD = re.compile(r"t10k|of|(part|batch|shard|fold)\d*|(?=.*\d)[\da-f]+")


def valid(text: str) -> str:
    """Text that UTF-8 can hold. A byte of a file name that was not UTF-8 reads as in `caf%E9`."""
    return _SURROGATE.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", text)


def composed(text: str) -> str:
    """macOS spells accents in file names apart from their letters."""
    return unicodedata.normalize("NFC", text)


def mended(names: Iterable[str]) -> dict[str, str]:
    """For each name that is not valid text, one that is, and that no other name has."""
    taken = set(names)
    found = {}
    for name in sorted(filter(_SURROGATE.search, taken)):
        text = valid(name)
        while text in taken:
            text += "%"
        taken.add(text)
        found[name] = text
    return found


def squeezed(name: str) -> str:
    """`Is_Member` and `is member` as `ismember`."""
    return re.sub(r"[\W_]", "", name.lower())


def words(name: str) -> list[str]:
    """`segTrain_2` as `seg`, `train` and `2`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_part(name: str) -> bool:
    """Whether the name is `train`, `Test`, `val_set` or the like, with no other word."""
    return bool(_PART.fullmatch(squeezed(name).rstrip("0123456789")))


def mentions_part(name: str) -> bool:
    return any(map(is_part, words(name)))


def require_one_set(files: Iterable[str], source: object) -> None:
    """Files may be pooled if their names differ in nothing but the part and the shard."""
    sets: dict[tuple[str, ...], str] = {}
    for file in sorted(files):
        pieces = re.findall(r"[^\W_]+", file.lower())
        sets.setdefault(tuple(p for p in pieces if not (is_part(p) or _SHARD.fullmatch(p))), file)
    if len(sets) > 1:
        raise InputError(
            f"{source} holds several data sets ({', '.join(sets.values())}). Give one file, or "
            "put the files of one set in a folder of their own."
        )


def folded(name: str) -> str:
    """What is left of a class name without its case, Unicode form, separators and padding."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    text = re.sub(r"^0*(\d+)(\.0+)?$", r"\1", text)
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", text)


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """The distinct names, in order, under their folded form."""
    found = defaultdict(list)
    for name in dict.fromkeys(names):
        found[folded(name)].append(name)
    return dict(found)


def places(found: Sequence[str], order: Sequence[str]) -> dict[str, int]:
    """Where the names are in `order`. Another spelling counts, if it can be only one class."""
    index = {name: i for i, name in enumerate(order)}
    listed = spellings(order)
    for key, alike in spellings(found).items():
        if len(alike) == len(listed.get(key, ())) == 1:
            index[alike[0]] = index[listed[key][0]]
    return {name: index[name] for name in found if name in index}


def unified(groups: Sequence[Iterable[str]], source: object) -> dict[str, str]:
    """Each class of several sides or parts, under the spelling of the first that has it.

    `A` and `a` within one group are two classes.
    """
    distinct = [sorted(set(group)) for group in groups]
    case_counts = any(len(spellings(group)) < len(group) for group in distinct)
    lookups = [set(group) for group in distinct]
    found: dict[str, str] = {}
    for alike in spellings(name for group in distinct for name in group).values():
        if any(group.issuperset(alike) for group in lookups):
            found.update(zip(alike, alike, strict=True))
        elif case_counts:
            raise InputError(
                f"{source}: the classes {' and '.join(map(repr, alike))} may be one or several, "
                "since spelling alone tells some classes apart. Spell each class one way."
            )
        else:
            found.update(dict.fromkeys(alike, alike[0]))
    return found


def unread_note(kind: str, unread: Sequence[str], source: str) -> tuple[str, ...]:
    return (f"These {kind} of {source} were not read: {', '.join(unread)}.",) if unread else ()
