"""Execute the code blocks of a manual page in order, in the working directory.

| Block | Is |
|---|---|
| `sh`, `cron` | Run. A command must exit with 0, or with what its comment says. |
| Any that begins with `# FILE` | Saved there. A `diff` edits that file. |
| `python` | Run. |
| `yaml` | Found in a study that the page has made by its end. |
| `text` | Found in what the page has printed so far, but for spacing and figures. |
"""

import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

from backtest_pipeline_tests import servers
from backtest_pipeline_tests.live_shops import invoke_cli

ROOT = Path(__file__).parents[2]


def extract_code_blocks(text):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)


class PageRunner:
    def __init__(self, monkeypatch, alert_url):
        self.monkeypatch, self.alert_url = monkeypatch, alert_url
        self.printed, self.namespace, self.excerpts = "", {}, []

    def run_page(self, text):
        for language, code in extract_code_blocks(text):
            file = re.match(r"# ([\w/]+\.\w+)\n", code)
            if language == "diff":
                _apply_diff(Path(file[1]), code[file.end() :].splitlines(keepends=True))
            elif language in ("sh", "cron", "ini"):
                for line in code.splitlines():
                    self._run(line)
            elif file:
                Path(file[1]).write_text(code[file.end() :])
            elif language == "python":
                with redirect_stdout(io.StringIO()) as output:
                    exec(code, self.namespace)
                self.printed += output.getvalue()
            elif language == "yaml":
                self.excerpts += code.splitlines()
            else:
                assert language == "text", f"nothing follows a block of {language}"
                _assert_lines_in(code.splitlines(), self.printed)
        _assert_lines_in(self.excerpts, "".join(f.read_text() for f in Path().rglob("*.yaml")))

    def _run(self, line):
        if line.startswith("export BACKTEST_ALERT_URLS="):
            self.monkeypatch.setenv("BACKTEST_ALERT_URLS", self.alert_url)
        elif command := re.search(r"(?:^|bin/)backtest (.*)", line):
            arguments = shlex.split(command[1], comments=True)
            if arguments[0] == "ui":
                self._serve(arguments)
                return
            result = invoke_cli(*arguments)
            expected_exit = re.search(r"# .*exits with (\d)", line)
            assert result.exit_code == (int(expected_exit[1]) if expected_exit else 0), (
                f"{line}\n{result.output}"
            )
            self.printed += result.output

    def _serve(self, arguments):
        if "Dagster UI" not in self.printed:
            with servers.start_server(Path.cwd(), "backtest_pipeline", *arguments):
                pass
            self.printed += Path("server.log").read_text()


def _apply_diff(file, lines):
    before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert file.read_text().count(before) == 1, f"{file} does not hold {before!r} once"
    file.write_text(file.read_text().replace(before, after))


def _assert_lines_in(lines, text):
    missing = [line for line in lines if _normalize_text(line) not in _normalize_text(text)]
    assert not missing, f"{missing} in\n{text}"


def _normalize_text(text):
    return re.sub(r"[\s─]", "", re.sub(r"[-+]?\d[\d,.]*", "0", text))
