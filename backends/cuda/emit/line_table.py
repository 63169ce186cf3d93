"""Debug metadata that becomes `.loc` directives, from which sanitizers, ours and NVIDIA's, name the user's line."""

from __future__ import annotations

import re

from kcompile.errors import Line


class LineTable:
    def __init__(self) -> None:
        self.nodes: dict[str, str] = {}
        self.version = self.node('!{i32 2, !"Debug Info Version", i32 3}')
        self.own_file = self.file("kcompile")
        fields = f"language: DW_LANG_C, file: {self.own_file}, emissionKind: DebugDirectivesOnly"
        self.unit = self.node(f"distinct !DICompileUnit({fields})")

    def node(self, text: str) -> str:
        return self.nodes.setdefault(text, f"!{len(self.nodes)}")

    def file(self, path: str) -> str:
        """ptxas understands no escaped quote, and takes only ASCII, so other characters become question marks."""
        plain = re.sub(r'[^ -~]|["\\]', "?", path)
        return self.node(f'!DIFile(filename: "{plain}", directory: "")')

    def function(self, name: str) -> str:
        signature = self.node("!DISubroutineType(types: !{})")
        fields = f'name: "{name}", file: {self.own_file}, type: {signature}, unit: {self.unit}'
        return self.node(f"distinct !DISubprogram({fields}, spFlags: DISPFlagDefinition)")

    def annotation(self, function: str, line: Line | None) -> str:
        """What follows an instruction that comes from this line."""
        if line is None:
            return ""
        scope = self.node(f"!DILexicalBlockFile(scope: {function}, file: {self.file(line.file)}, discriminator: 0)")
        return ", !dbg " + self.node(f"!DILocation(line: {line.number}, scope: {scope})")

    def __str__(self) -> str:
        named = [f"!llvm.module.flags = !{{{self.version}}}", f"!llvm.dbg.cu = !{{{self.unit}}}"]
        return "\n".join([*named, *(f"{name} = {text}" for text, name in self.nodes.items())]) + "\n"
