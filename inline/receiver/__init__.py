"""The radio on received packets: from a capture, an interface or a Python program, to indications."""
