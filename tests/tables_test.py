"""Tables in a terminal and in a notebook."""

from xml.etree import ElementTree

from absl.testing import absltest

from jconv import tables

AWKWARD = "[bold]<script>&$x$:smile:[/bold]"


class Things(tables.Rows):
    header = ("name", "kind")
    summary = ("kind",)

    def cells(self, row):
        return row


class TablesTest(absltest.TestCase):
    def test_long_cells_wrap_within_80_columns_and_lose_nothing(self):
        text = str(tables.Table(("a", "b"), [("x" * 200, "y " * 100)], "t " * 100, ["z" * 100]))
        self.assertLessEqual(max(map(len, text.splitlines())), 80)
        self.assertEqual([text.count(letter) for letter in "xyzt"], [200, 100, 100, 100])

    def test_nothing_is_read_as_markup(self):
        table = tables.Table((AWKWARD,), [(AWKWARD,)], AWKWARD, [AWKWARD])
        self.assertEqual(str(table).count(AWKWARD), 4)
        page = ElementTree.fromstring(table._repr_html_())
        self.assertEqual("".join(page.itertext()), AWKWARD * 4)
        self.assertIsNone(page.find(".//script"))

    def test_thousands_of_rows_are_summarised_with_the_rest_on_request(self):
        rows = Things((f"op{i}", "odd" if i % 2 else "even") for i in range(3000))
        self.assertEqual(rows.table().rows, [("1500", "even"), ("1500", "odd")])
        self.assertIn(".table(full=True)", rows._repr_html_())
        self.assertLen(rows.table(full=True).rows, 3000)
        self.assertIn("op2999", str(rows[-5:]))

    def test_a_summary_says_what_it_leaves_out(self):
        self.assertIn("leaves out 60", str(Things(("op", str(i)) for i in range(100))))

    def test_a_long_path_is_folded_before_an_ops_name_is(self):
        row = "conv_general_dilated", "layer/" * 12, "weights/" * 9, "pallas_pointwise", "a reason in many words " * 3
        lines = repr(tables.Table(list("abcde"), [row])).splitlines()
        self.assertContainsSubset({row[0], row[3]}, lines[2].split())
        self.assertLessEqual(max(map(len, lines)), tables.WIDTH)


if __name__ == "__main__":
    absltest.main()
