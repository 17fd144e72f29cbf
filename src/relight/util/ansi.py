"""The patterns of a terminal's escape sequences."""

# A control sequence, such as a colour, or a command that sets a title or a link.
CONTROL_SEQUENCE = r"\[[0-?]{0,30}[A-Za-z@~]"
ANSI_ESCAPE = rf"\x1b(?:{CONTROL_SEQUENCE}|\][^\x07\x1b\n]{{0,500}}(?:\x07|\x1b\\))"
