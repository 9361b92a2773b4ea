"""Read report.html as a reader sees it."""

from html.parser import HTMLParser

from runner.report.write import write_report


class Page(HTMLParser):
    """The page's tags, its text, and the rows of its tables of recipes."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.tables, self._in_row, self._compares = [], "", [], False, False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "section":
            self._compares = ("class", "comparison") in attrs
            self.tables += [[]] * self._compares
        elif self._compares and tag == "tr":
            self.tables[-1].append([])
            self._in_row = True
        elif self._in_row and tag in ("td", "th"):
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        self._in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += data
        if self._in_row and self.tables[-1][-1]:
            self.tables[-1][-1][-1] += data

    def rows(self, index=0):
        header, *body = ([" ".join(c.split()) for c in row] for row in self.tables[index])
        return [dict(zip(header, row, strict=True)) for row in body]

    def table(self, index=0):
        """The first row of each recipe, which is that of its packed file."""
        table = {}
        for row in self.rows(index):
            table.setdefault(row["optimization"], row)
        return table


def report(root):
    write_report(root)
    return Page(root / "report.html")
