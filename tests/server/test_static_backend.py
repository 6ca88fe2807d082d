from testkit.searches import SearchLimitTests
from testkit.stac import StacContractTests, schemas  # noqa: F401


class TestStaticBackend(StacContractTests, SearchLimitTests):
    pass
