import numpy as np
import pytest

from treecensus.errors import InputError
from treecensus.io.tables.columns import read_columns

COLUMN_ALIASES = {"zone": "country name", "forest_ha": "forest", "note": ""}


def read_csv_text(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "table.csv").write_text(text, encoding)
    return read_columns(str(path), "table", COLUMN_ALIASES, ["note"])


@pytest.mark.parametrize(
    "text",
    [
        "zone,forest_ha\nCôte d'Ivoire,1234.5\nTogo,\n",
        "Forest by country\n\nFOREST (ha);Country\n1.234,5;Côte d'Ivoire\n;\nn/a; Togo\n",
        "Name\tZone\tForest\nx\tCôte d'Ivoire\t1,234.500 ha\ny\tTogo\t\n",
        "zone;forest\nCôte d'Ivoire;1234,500\nTogo;\n",
    ],
)
def test_read_columns_handles_separators_titles_and_decimal_marks(tmp_path, text):
    table = read_csv_text(tmp_path, text, "cp1252")

    assert table.texts.to_dict("list").keys() == {"zone", "forest_ha"}
    assert list(table.texts["zone"]) == ["Côte d'Ivoire", "Togo"]
    np.testing.assert_array_equal(table.parse_numbers("forest_ha", ["ha"]), [1234.5, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('zone,forest\nTogo,"1,234"\n', "row 2: the forest_ha '1,234' is ambiguous: its separator"),
        ("zone,forest\n\nTogo,12 km\n", "row 3: the forest_ha '12 km' is not a number"),
        ("zone,area\nTogo,1\n", "has no column forest_ha. Available columns: zone, area"),
        ("name,country,forest\nTogo,TG,1\n", "name and country each match `zone`"),
        ("a,b\n1,2\n", "no header row with the names zone, forest_ha"),
    ],
)
def test_ambiguous_table_is_rejected_with_reason(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_text(tmp_path, text).parse_numbers("forest_ha", ["ha"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_minus_sign_is_decoded_correctly(tmp_path, encoding):
    rows = "".join(f"A{n},\N{MINUS SIGN}119.000{n}\n" for n in range(5))
    assert (
        read_csv_text(tmp_path, f"zone,forest\n{rows}", encoding).parse_numbers("forest_ha")[4]
        == -119.0004
    )
