"""The tables of the page on performance."""

from absl.testing import absltest, parameterized

from benchmarks import catalog, report

PAGE = "<!-- a -->\n{}<!-- end -->\nA heading\n<!-- b -->\nb's table\n<!-- end -->\n"


def run_of(times, card="H100"):
    rows = [dict(suite="main", group="3x3", layer=layer, us=us) for layer, us in times.items()]
    return dict(card=card, jax="0.11.2", rows=rows)


class ReportTest(parameterized.TestCase):
    @parameterized.parameters("", "an old table\n")
    def test_a_section_replaces_only_its_own_lines(self, old):
        self.assertEqual(report.with_section(PAGE.format(old), "a", "new\n"), PAGE.format("new\n"))

    def test_figures_with_no_place_are_not_dropped(self):
        with self.assertRaisesRegex(ValueError, "no place for 'c'"):
            report.with_section(PAGE, "c", "new\n")

    def test_a_later_run_replaces_only_its_own_layers(self):
        runs = [run_of(dict(a=1, b=2, c=3)), run_of(dict(b=4))]
        self.assertEqual(report.merged(runs), run_of(dict(a=1, b=4, c=3)))

    def test_runs_of_two_cards_are_not_merged(self):
        with self.assertRaisesRegex(ValueError, "one card.*H100.*H200"):
            report.merged([run_of(dict(a=1)), run_of(dict(b=2), "H200")])

    def test_part_of_a_suite_does_not_replace_its_table(self):
        with self.assertRaisesRegex(ValueError, "'main' would lose .*31x31"):
            report.write_docs(run_of({str(layer): 1 for layer in catalog.SUITES["main"][:-1]}))

    @parameterized.parameters(*catalog.SUITES)
    def test_the_page_lists_each_layer_once(self, suite):
        page = (report.DOCS / "performance.md").read_text(encoding="utf-8")
        layers = [f"| {layer.group} | {layer} |" for layer in catalog.SUITES[suite]]
        self.assertEqual({layer: page.count(layer) for layer in layers}, dict.fromkeys(layers, 1))


if __name__ == "__main__":
    absltest.main()
