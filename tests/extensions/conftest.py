# The description of `imagery` lists the sources that are registered when this module is imported.
# Import it before any toy, so that other tests generate the committed workflows.
import treecensus.pipeline.config  # noqa: F401
