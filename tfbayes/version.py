"""The release of tfbayes. Every file that it writes records it."""

VERSION = "0.2.0"
