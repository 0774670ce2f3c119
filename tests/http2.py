"""Just enough HTTP/2 and protobuf to send small requests, and to see each frame of the answers."""

import itertools
import socket
import ssl
import struct

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS = 4
GRPC = "/inference.GRPCInferenceService/"


class Connection:
    """Over TLS with `service.pem`, or else in the clear."""

    def __init__(self, url, patience=60):
        scheme, place = url.split("://")
        host, port = place.split(":")
        self.socket = socket.create_connection((host, int(port)), patience)
        if scheme == "https":
            context = ssl.create_default_context(cafile="service.pem")
            context.set_alpn_protocols(["h2"])
            self.socket = context.wrap_socket(self.socket, server_hostname=host)
        self.reader, self.streams = self.socket.makefile("rb"), itertools.count(1, 2)
        self.target = {":method": "POST", ":scheme": scheme, ":authority": place}
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.write(SETTINGS, 0, 0, struct.pack(">HI", 4, 1 << 30))
        self.write(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))

    def close(self):
        self.reader.close()
        self.socket.close()

    def write(self, kind, flags, stream, payload):
        head = len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        self.socket.sendall(head + payload)

    def open(self, path):
        stream, fields = next(self.streams), {":path": path, **self.target}
        block = (f"\0{chr(len(name))}{name}{chr(len(text))}{text}" for name, text in fields.items())
        self.write(HEADERS, END_HEADERS, stream, "".join(block).encode())
        return stream

    def frames(self, stream):
        """The kind and the payload of each, until the stream ends."""
        while len(head := self.reader.read(9)) == 9:
            kind, flags, number = struct.unpack(">BBI", head[3:])
            payload = self.reader.read(int.from_bytes(head[:3], "big"))
            if kind in (SETTINGS, PING) and not flags & ACK:
                self.write(kind, ACK, 0, payload if kind == PING else b"")
            elif number == stream and kind in (DATA, HEADERS, RESET):
                yield kind, payload
                if flags & END_STREAM or kind == RESET:
                    return

    def post(self, path, body):
        """The blocks of headers, as HPACK has written them, and the body."""
        self.write(DATA, END_STREAM, stream := self.open(path), body)
        frames = list(self.frames(stream))
        blocks = [payload for kind, payload in frames if kind == HEADERS]
        return blocks, b"".join(payload for kind, payload in frames if kind == DATA)

    def exchange(self, stream, message):
        """The next message of a gRPC stream, or nothing if the stream ends."""
        self.write(DATA, 0, stream, message)
        found = b""
        for kind, payload in self.frames(stream):
            found += payload * (kind == DATA)
            if len(found) >= 5 + int.from_bytes(found[1:5], "big"):
                break
        return found


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    return varint(number << 3 | 2) + varint(len(value)) + value


def fields(message):
    """The last value of each field. All must have a length."""

    def number():
        nonlocal message
        end = next(index for index, byte in enumerate(message) if byte < 128) + 1
        digits, message = message[:end], message[end:]
        return sum((byte & 127) << 7 * index for index, byte in enumerate(digits))

    found = {}
    while message:
        key, size = number(), number()
        assert key & 7 == 2 and size <= len(message)
        found[key >> 3], message = message[:size], message[size:]
    return found


def infer_request(model, name, integers, classes=0):
    """With its prefix, and with one input of INT64 in a typed list."""
    tensor = field(1, name.encode()) + field(2, b"INT64") + field(3, varint(len(integers)))
    tensor += field(5, field(3, b"".join(map(varint, integers))))
    message = field(1, model.encode()) + field(5, tensor)
    if classes:
        wish = field(1, b"classification") + field(2, b"\x10" + varint(classes))
        message += field(6, field(1, b"y") + field(2, wish))
    return b"\0" + len(message).to_bytes(4, "big") + message
