"""How things are shown. Stored text reaches a terminal only through `inert`."""
