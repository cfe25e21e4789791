from trt_fuse.builder.polygraphy_plugins.adapter import Pattern

_pattern = Pattern("linear_cross_entropy")
get_plugin_metadata = _pattern.get_plugin_metadata
get_matching_subgraphs = _pattern.get_matching_subgraphs
replace_with_plugin = _pattern.replace_with_plugin
