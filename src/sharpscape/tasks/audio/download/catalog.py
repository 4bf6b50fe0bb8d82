"""The public datasets that can be fetched."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetDownloadSpec:
    title: str
    credit: str
    license: str
    base_url: str  # of the directory that holds the archives
    archives: dict[str, str | None]  # with their checksums, as ALGORITHM:HEX
    member_regex: str  # matches the members to unpack; its group is the name to unpack to
    required_bytes: int  # once unpacked, with room for one archive
    # GitHub regenerates its archives, so their bytes may change. This checks the recordings in them.
    audio_digest: str | None = None


_TAU_ARCHIVE_PREFIX = "TAU-urban-acoustic-scenes-2020-mobile-development"
_TAU_MD5 = {
    "audio.1": "b1e85b8a908d3d6a6ab73268f385d5c8",
    "audio.2": "4310a13cc2943d6ce3f70eba7ba4c784",
    "audio.3": "ed38956c4246abb56190c1e9b602b7b8",
    "audio.4": "97ab8560056b6816808dedc044dcc023",
    "audio.5": "b50f5e0bfed33cd8e52cb3e7f815c6cb",
    "audio.6": "fbf856a3a86fff7520549c899dc94372",
    "audio.7": "0dbffe7b6e45564da649378723284062",
    "audio.8": "bb6f77832bf0bd9f786f965beb251b2e",
    "audio.9": "a65596a5372eab10c78e08a0de797c9e",
    "audio.10": "2ad595819ffa1d56d2de4c7ed43205a6",
    "audio.11": "0ad29f7040a4e6a22cfd639b3a6738e5",
    "audio.12": "e5f4400c6b9697295fab4cf507155a2f",
    "audio.13": "8855ab9f9896422746ab4c5d89d8da2f",
    "audio.14": "092ad744452cd3e7de78f988a3d13020",
    "audio.15": "4b5eb85f6592aebf846088d9df76b420",
    "audio.16": "2e0a89723e58a3836be019e6996ae460",
    "meta": "6eae9db553ce48e4ea246e34e50a3cf5",
    "doc": "175f40dc3fec144347abad4d2962b7ae",
}

DOWNLOAD_SPECS = {
    "tau2020": DatasetDownloadSpec(
        title="TAU Urban Acoustic Scenes 2020 Mobile, development set",
        credit="T. Heittola, A. Mesaros and T. Virtanen",
        license="non-commercial use only; see zenodo.org/records/3819968",
        base_url="https://zenodo.org/records/3819968/files/",
        archives={
            f"{_TAU_ARCHIVE_PREFIX}.{part}.zip": f"md5:{checksum}" for part, checksum in _TAU_MD5.items()
        },
        member_regex=r"[^/]+/(.+)",
        required_bytes=34 * 10**9,
    ),
    "esc10": DatasetDownloadSpec(
        title="ESC-10",
        credit="K. J. Piczak, and the contributors that its README.txt lists",
        license="CC BY 3.0",
        base_url="https://github.com/karolpiczak/ESC-10/archive/",
        archives={"553c8f1.zip": None},
        member_regex=r"[^/]+/([^/]+/[^/]+\.ogg|README\.txt)",
        required_bytes=10 * 10**7,
        audio_digest="180c07312f4694e7b43bafb07af1213f0763a91589dc4205533451e2b005b144",
    ),
    "fsdd": DatasetDownloadSpec(
        title="Free Spoken Digit Dataset",
        credit="Z. Jackson and others",
        license="CC BY-SA 4.0",
        base_url="https://github.com/Jakobovski/free-spoken-digit-dataset/archive/",
        archives={"26eb9aa.zip": None},
        member_regex=r"[^/]+/recordings/([^/]+\.wav)",
        required_bytes=5 * 10**7,
        audio_digest="0fbe6612aaa20a80ef4371894a46e060038337a518fe3d4728cb7eee7caa013c",
    ),
}
