"""A signed apt repository on disk, made with a throwaway key."""

import base64
import hashlib
import struct
import subprocess
import time

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa


def _number(value):
    return struct.pack(">H", value.bit_length()) + value.to_bytes((value.bit_length() + 7) // 8)


def _packet(tag, body):
    return struct.pack(">BH", 0x81 | tag << 2, len(body)) + body


def _crc24(data):
    crc = 0xB704CE
    for byte in data:
        crc ^= byte << 16
        for _ in range(8):
            crc = crc << 1 ^ (0x1864CFB if crc & 0x800000 else 0)
    return crc.to_bytes(3)


class Key:
    """Just enough of OpenPGP version 4 to sign a Release file without gpg and its agent."""

    def __init__(self):
        self._rsa = rsa.generate_private_key(65537, 2048)
        self._time = struct.pack(">I", int(time.time()) - 3600)
        numbers = self._rsa.public_key().public_numbers()
        public = _packet(
            6, b"\x04" + self._time + b"\x01" + _number(numbers.n) + _number(numbers.e)
        )
        self._id = hashlib.sha1(public).digest()[-8:]
        name = b"test archive"
        claim = public + struct.pack(">BI", 0xB4, len(name)) + name
        self.keyring = public + _packet(13, name) + self._signature(0x13, claim, b"\x02\x1b\x03")

    def sign(self, data):
        packet = self._signature(0, data)
        body = base64.encodebytes(packet) + b"=" + base64.b64encode(_crc24(packet))
        return b"-----BEGIN PGP SIGNATURE-----\n\n" + body + b"\n-----END PGP SIGNATURE-----\n"

    def _signature(self, kind, data, extra=b""):
        fields = b"\x05\x02" + self._time + b"\x09\x10" + self._id + extra
        head = struct.pack(">4BH", 4, kind, 1, 8, len(fields)) + fields
        signed = data + head + struct.pack(">BBI", 4, 0xFF, len(head))
        value = int.from_bytes(self._rsa.sign(signed, padding.PKCS1v15(), hashes.SHA256()))
        return _packet(2, head + b"\0\0" + hashlib.sha256(signed).digest()[:2] + _number(value))


def _control(name, depends):
    text = f"Package: {name}\nVersion: 1:2.0\nArchitecture: all\nMaintainer: test\n"
    return text + "Description: test\n" + (f"Depends: {depends}\n" if depends else "")


def build_deb(folder, name, files=None, depends=""):
    """Build folder/NAME.deb from {path: bytes}, and return its entry for an index."""
    tree, deb = folder / name, folder / f"{name}.deb"
    for path, data in {"DEBIAN/control": _control(name, depends).encode(), **(files or {})}.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_bytes(data)
        (tree / path).chmod(0o755)
    (tree / "DEBIAN").chmod(0o755)
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, deb], check=True, capture_output=True)
    data = deb.read_bytes()
    where = f"Filename: pool/{deb.name}\nSize: {len(data)}\n"
    return f"{_control(name, depends)}{where}SHA256: {hashlib.sha256(data).hexdigest()}\n\n"


def publish(mirror, suite, entries, key, valid_until=None):
    """Index packages of mirror/pool as a suite, unsigned if `key` is None."""
    arch = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    dist, name, index = mirror / "dists" / suite, f"main/binary-{arch}/Packages", "".join(entries)
    (dist / name).parent.mkdir(parents=True)
    (dist / name).write_text(index)
    release = f"Suite: {suite}\nDate: Sat, 01 Jan 2022 00:00:00 UTC\nArchitectures: {arch}\n"
    release += f"Valid-Until: {valid_until}\n" if valid_until else ""
    release += f"Components: main\nSHA256:\n {hashlib.sha256(index.encode()).hexdigest()} "
    release += f"{len(index)} {name}\n"
    (dist / "Release").write_text(release)
    if key:
        (dist / "Release.gpg").write_bytes(key.sign(release.encode()))
