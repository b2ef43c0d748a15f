import struct


def build_class_file(name):
    """Return the Java 8 bytecode of an empty public class, such as `example/Library`."""
    constants = b"".join(
        struct.pack(">BH", 1, len(text)) + text.encode() + struct.pack(">BH", 7, index)
        for index, text in ((1, name), (3, "java/lang/Object"))
    )
    header = struct.pack(">IHHH", 0xCAFEBABE, 0, 52, 5)
    return header + constants + struct.pack(">7H", 0x21, 2, 4, 0, 0, 0, 0)
