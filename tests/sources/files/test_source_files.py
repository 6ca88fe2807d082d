"""Which files a raster is read from."""

from pathlib import Path

import fsspec
import pytest

from treecensus.sources.files.identity import list_source_files


def format_vrt(*names, relative=1):
    sources = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="{relative}">{name}</SourceFilename>'
        "</SimpleSource>"
        for name in names
    )
    band = f'<VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand>'
    return f'<VRTDataset rasterXSize="8" rasterYSize="8">{band}</VRTDataset>'


def write_files(root, contents):
    for name, content in contents.items():
        with fsspec.open(f"{root}/{name}", "w") as file:
            file.write(content)
    return [f"{root}/{name}" for name in contents]


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path)


def test_nested_vrts_and_sidecars_are_listed_once_despite_a_cycle(root):
    expected = write_files(
        root,
        {
            "state.vrt": format_vrt("counties/county.xml", "missing.tif", "WMS:http://127.0.0.1/"),
            "counties/county.xml": format_vrt("../a.1.tif", "../state.vrt", "county.xml"),
            **dict.fromkeys(["a.1.tif", "a.1.tfw", "a.1.tif.aux.xml", "a.1.tif.msk"], "content"),
        },
    )
    write_files(root, dict.fromkeys(["a.1.csv", "a.2.tif", "a.2.tfw", "a.tfw"], "content"))
    assert list_source_files(f"{root}/state.vrt") == expected


def test_many_sources_in_one_directory_are_listed(root):
    names = [f"{index}.tif" for index in range(70)]
    contents = {"all.vrt": format_vrt(*names), **dict.fromkeys([*names, "69.tif.msk"], "content")}
    expected = write_files(root, contents)
    assert list_source_files(f"{root}/all.vrt") == expected


@pytest.mark.parametrize(
    "name",
    ['NETCDF:"{}":rain', "NETCDF:{}:rain", "/vsizip/{}/a.tif", "vrt://{}?bands=1", "/vsigzip/{}"],
)
def test_a_file_is_found_within_a_gdal_dataset_name(root, tmp_path, name):
    [source] = write_files(root, {"data.zip": "content"})
    vrt = format_vrt(name.format(source.replace("s3://", "/vsis3/")), relative=0)
    [path] = write_files(tmp_path, {"a.vrt": vrt})
    assert list_source_files(path) == [path, source]


def test_a_cycle_through_a_symbolic_link_ends(tmp_path):
    Path(tmp_path, "link").symlink_to(tmp_path)
    expected = write_files(tmp_path, {"a.vrt": format_vrt("link/a.vrt")})
    assert list_source_files(expected[0]) == expected
