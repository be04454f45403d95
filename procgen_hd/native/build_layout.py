"""Build step: read addresses, field offsets and virtual slots from the engine's symbols and DWARF, by name."""

import struct
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

POINTER_SIZE = 8

# C++ constant: symbol
ADDRESSES = {
    "step": "_ZN4Game4stepEv",
    "reset": "_ZN4Game5resetEv",
    "render_to_buf": "_ZN4Game13render_to_bufEPviib",
    "draw_image": "_ZN17BasicAbstractGame10draw_imageERN9ProcGenQt8QPainterERNS0_6QRectFEfbiiff",
    "draw_entity": "_ZN17BasicAbstractGame11draw_entityERN9ProcGenQt8QPainterERKSt10shared_ptrI6EntityE",
    "get_screen_rect": "_ZN17BasicAbstractGame15get_screen_rectEfffff",
    "get_object_rect": "_ZN17BasicAbstractGame15get_object_rectERKSt10shared_ptrI6EntityE",
    "color_rgba": "_ZNK9ProcGenQt6QColor4rgbaEv",
    "image_construct": "_ZN9ProcGenQt6QImageC1EPhiiiNS0_6FormatEPFvPvES3_",
    "image_destruct": "_ZN9ProcGenQt6QImageD1Ev",
    "image_bits": "_ZNK9ProcGenQt6QImage9constBitsEv",
    "image_cache_key": "_ZNK9ProcGenQt6QImage8cacheKeyEv",
    "image_format": "_ZNK9ProcGenQt6QImage6formatEv",
    "painter_construct": "_ZN9ProcGenQt8QPainterC1EPNS_12QPaintDeviceE",
    "painter_destruct": "_ZN9ProcGenQt8QPainterD1Ev",
    "painter_engine": "_ZNK9ProcGenQt8QPainter11paintEngineEv",
    "painter_opacity": "_ZNK9ProcGenQt8QPainter7opacityEv",
    "painter_transform": "_ZNK9ProcGenQt8QPainter14worldTransformEv",
    "painter_translate": "_ZN9ProcGenQt8QPainter9translateERKNS_7QPointFE",
    "painter_rotate": "_ZN9ProcGenQt8QPainter6rotateEd",
    "painter_reset_transform": "_ZN9ProcGenQt8QPainter14resetTransformEv",
    "painter_set_opacity": "_ZN9ProcGenQt8QPainter10setOpacityEd",
    "transform_type": "_ZNK9ProcGenQt10QTransform4typeEv",
}
RASTER = "_ZN9ProcGenQt18QRasterPaintEngine"
# vtable: {C++ constant: the function in that slot}. No game adds a virtual function to those of its base.
SLOTS = {
    "game": (
        "_ZTV17BasicAbstractGame",
        {
            "observe": "_ZN4Game7observeEv",
            "game_step": "_ZN17BasicAbstractGame9game_stepEv",
            "game_draw": "_ZN17BasicAbstractGame9game_drawERN9ProcGenQt8QPainterERKNS0_5QRectE",
            "asset_for_type": "_ZN17BasicAbstractGame14asset_for_typeEiRSt6vectorISsSaISsEE",
            "image_for_type": "_ZN17BasicAbstractGame14image_for_typeEi",
            "theme_for_grid_obj": "_ZN17BasicAbstractGame18theme_for_grid_objEi",
            "get_tile_aspect_ratio": "_ZN17BasicAbstractGame21get_tile_aspect_ratioERKSt10shared_ptrI6EntityE",
            "should_draw_entity": "_ZN17BasicAbstractGame18should_draw_entityERKSt10shared_ptrI6EntityE",
        },
    ),
    "raster": (
        "_ZTVN9ProcGenQt18QRasterPaintEngineE",
        {
            "draw_image": RASTER + "9drawImageERKNS_6QRectFERKNS_6QImageES3_NS_6QFlagsINS_2Qt19ImageConversionFlagEEE",
            "fill_rect": RASTER + "8fillRectERKNS_6QRectFERKNS_6QColorE",
            "draw_ellipse": RASTER + "11drawEllipseERKNS_6QRectFE",
            "draw_lines": RASTER + "9drawLinesEPKNS_5QLineEi",
        },
    ),
}
# (source file, class): members, nested ones with dots
FIELDS = {
    ("vecgame.cpp", "VecGame"): ["games"],
    ("entity.cpp", "Entity"): ["rotation", "alpha"],
    ("game.cpp", "Game"): [
        "action", "cur_time", "timeout", "level_seed_low", "level_seed_high", "current_level_seed", "prev_level_seed",
        "step_data.reward", "step_data.done", "step_data.level_complete", "options.use_sequential_levels",
        "options.center_agent", "options.distribution_mode", "options.restrict_themes", "options.use_generated_assets",
    ],
    ("basic-abstract-game.cpp", "BasicAbstractGame"): [
        "basic_assets", "basic_reflections", "asset_aspect_ratios", "asset_num_themes", "grid.w", "grid.h",
        "grid.data", "out_of_bounds_object", "main_width", "main_height", "center_x", "center_y", "visibility",
        "unit", "view_dim", "x_off", "y_off",
    ],
}  # fmt: skip
# Named constants and enumerators that basic-abstract-game.cpp sees.
CONSTANTS = ["INVALID_OBJ", "RENDER_EPS", "PI", "Format_RGB32", "Format_ARGB32_Premultiplied"]


def name_of(entry: Any) -> str:
    return entry.attributes["DW_AT_name"].value.decode() if "DW_AT_name" in entry.attributes else ""


def constants(unit: Any) -> dict[str, str]:
    values = {}
    for entry in unit.iter_DIEs():
        if "DW_AT_const_value" in entry.attributes and name_of(entry) in CONSTANTS:
            value = entry.attributes["DW_AT_const_value"].value
            # A float comes as its bytes.
            values[name_of(entry)] = (
                f"{struct.unpack('f', bytes(value))[0]}f" if isinstance(value, list) else str(value)
            )
    return {name: values[name] for name in CONSTANTS}


def field_offsets(units: dict[str, Any]) -> dict[str, int]:
    offsets = {}
    for (source, class_name), paths in FIELDS.items():
        definition = next(
            entry
            for entry in units[source].get_top_DIE().iter_children()
            if name_of(entry) == class_name and "DW_AT_byte_size" in entry.attributes
        )
        for path in paths:
            owner, offset = definition, 0
            for name in path.split("."):
                member = next(m for m in owner.iter_children() if m.tag == "DW_TAG_member" and name_of(m) == name)
                offset += member.attributes["DW_AT_data_member_location"].value
                owner = member.get_DIE_from_attribute("DW_AT_type")
            offsets[path.replace(".", "_")] = offset
    return offsets


def virtual_slots(elf: Any, symbols: dict[str, Any]) -> dict[str, int]:
    # A vtable's entries are blank in the file: the loader fills them from these relocations.
    targets = {r["r_offset"]: r["r_addend"] for r in elf.get_section_by_name(".rela.dyn").iter_relocations()}
    slots = {}
    for owner, (table_name, functions) in SLOTS.items():
        start, size = symbols[table_name]["st_value"], symbols[table_name]["st_size"]
        # Objects point past the table's two header words.
        entries = [targets.get(at) for at in range(start + 2 * POINTER_SIZE, start + size, POINTER_SIZE)]
        slots[f"{owner}_count"] = len(entries)
        slots |= {name: entries.index(symbols[symbol]["st_value"]) for name, symbol in functions.items()}
    return slots


def layout_header(library: Path) -> str:
    with library.open("rb") as file:
        elf: Any = ELFFile(file)
        symbols = {symbol.name: symbol for symbol in elf.get_section_by_name(".symtab").iter_symbols()}
        units = {Path(name_of(unit.get_top_DIE())).name: unit for unit in elf.get_dwarf_info().iter_CUs()}
        groups: dict[str, dict[str, Any]] = {
            "address": {name: symbols[symbol]["st_value"] for name, symbol in ADDRESSES.items()},
            "field": field_offsets(units),
            "constant": constants(units["basic-abstract-game.cpp"]),
            "slot": virtual_slots(elf, symbols),
        }
    lines = ["// Generated by build_layout.py.", "#pragma once"]
    for group, values in groups.items():
        lines += [f"namespace {group} {{", *(f"constexpr auto {k} = {v};" for k, v in values.items()), "}"]
    return "\n".join(lines) + "\n"
