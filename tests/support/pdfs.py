"""Writes PDFs object by object, so that no test depends on the library that reads them."""

import hashlib

FONT = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
# The PDF standard pads every password with these bytes.
_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


def words(text):
    return f"BT /F 12 Tf 10 20 Td ({text}) Tj ET"


def stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def pdf(*contents, size=(100, 50), page="", catalog="", more=(), trailer=""):
    """A page for each content stream, or for each (content, size). `more` are objects 3, 4, ..."""
    first = 3 + len(more)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(contents)))
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>"]
    objects += [f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>", *more]
    for each in contents:
        content, (width, height) = (each, size) if isinstance(each, str) else each
        entries = f"/MediaBox [0 0 {width} {height}] /Contents {len(objects) + 2} 0 R"
        objects += [f"<< /Type /Page /Parent 2 0 R {entries} {FONT} {page} >>", stream(content)]
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{each}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}"
    return f"{text}{table}{end}\n%%EOF\n".encode("latin-1")


def encrypted(content, password):
    """One page under the standard's 40-bit RC4. With an empty password, only its owner has one."""
    owner, rights, name = bytes(range(32)), -64, b"0123456789abcdef"
    padded = (password + _PADDING)[:32]
    key = hashlib.md5(padded + owner + rights.to_bytes(4, "little", signed=True) + name).digest()[
        :5
    ]
    hidden = _rc4(hashlib.md5(key + bytes([5, 0, 0, 0, 0])).digest()[:10], content.encode())
    checks = f"/O <{owner.hex()}> /U <{_rc4(key, _PADDING).hex()}>"
    handler = f"<< /Filter /Standard /V 1 /R 2 /P {rights} {checks} >>"
    trailer = f"/Encrypt 3 0 R /ID [<{name.hex()}> <{name.hex()}>]"
    return pdf(hidden.decode("latin-1"), more=[handler], trailer=trailer)


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for count, byte in enumerate(data, 1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)
