"""Config keys: their declarations, and how a config is loaded and resolved."""

from udaplugins.config.auto_config import (
    DataStatistics,
    ImageStatistics,
    LabelStatistics,
    SizeStatistics,
    compute_instance_limits,
)
from udaplugins.config.declarations import (
    INHERITED,
    KEYS,
    Constraint,
    Key,
    check_batch_divisibility,
    check_group,
    check_values,
    get_legacy_settings,
    is_architecture_key,
    register_keys,
    require_range,
)
from udaplugins.config.files import get_shipped_path
from udaplugins.config.loading import (
    PLUGIN_HINT,
    add_config_keys,
    build_default_config,
    get_default_device,
    parse_overrides,
    read_config,
)
from udaplugins.config.resolution import parse_model_overrides, resolve_config
from udaplugins.config.scale import (
    ResizeRule,
    SideRange,
    build_test_resize_rule,
    get_reference_range,
)
from udaplugins.config.values import (
    Settings,
    get_class_table,
    get_first_target_iter,
    get_first_target_only_iter,
    get_source_names,
    get_value,
    has_training_labels,
    parse_settings,
    to_settings,
    update_config,
)
