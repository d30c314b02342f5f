from serve_app.engine.install.apt import deb822_sources, debian_mirrors, one_line_sources

KEY = "/usr/share/keyrings/debian-archive-keyring.gpg"


def test_mirrors_from_one_line_sources():
    text = f"""# deb http://old.invalid/debian bookworm main
deb cdrom:[Debian]/ bookworm main
deb-src http://source.invalid/debian bookworm main
deb http://security.invalid/debian-security bookworm-security main
deb [arch=amd64 signed-by=/etc/apt/keyrings/vendor.gpg] http://vendor.invalid bookworm main
deb http://flat.invalid/ ./
  deb [ signed-by={KEY} ] http://a.invalid/debian bookworm contrib main # ours
deb http://a.invalid/debian bookworm main
deb\thttp://b.invalid/debian stable main\r
"""
    assert debian_mirrors(list(one_line_sources(text)), "bookworm") == [
        "http://a.invalid/debian",
        "http://b.invalid/debian",
    ]


def test_mirrors_from_deb822_sources():
    text = f"""Types: deb deb-src
# URIs: http://old.invalid/debian
uris: mirror+file:///etc/apt/mirrors/debian.list
 http://a.invalid/debian
Suites: trixie trixie-updates
Components: main contrib
Signed-By: {KEY}

Enabled: no
Types: deb
URIs: http://off.invalid/debian
Suites: trixie
Components: main

Types: deb
URIs: http://vendor.invalid
Suites: stable
Components: main
Signed-By:
 -----BEGIN PGP PUBLIC KEY BLOCK-----
 .
 abc
"""
    assert debian_mirrors(list(deb822_sources(text)), "trixie") == [
        "mirror+file:///etc/apt/mirrors/debian.list",
        "http://a.invalid/debian",
    ]
