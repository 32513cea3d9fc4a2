"""Listing and tagging templates, through E2B's Python SDK."""

import e2b
import pytest
from e2b import Sandbox, Template
from lab import PATIENCE


def test_a_tag_names_a_build_in_listings_and_creates():
    built = Template.build(Template().from_image("tiny"), "app:v1", tags=["next"], cpu_count=1, memory_mb=128)
    assert built.tags == ["next", "v1"]
    assert [Template.exists(name) for name in ("app", "app:v1", "app:v2")] == [True, True, False]
    assert Template.get_info("app").default_build is None

    assert Template.assign_tags("app:v1", ["default", "stable"]).build_id == built.build_id
    Template.remove_tags("app", "next")
    tags = {each.tag: each.build_id for each in Template.get_tags("app")}
    assert tags == dict.fromkeys(["default", "stable", "v1"], built.build_id)
    [build] = Template.list_builds("app", tags=["stable"], statuses=["ready"]).next_items()
    assert (build.build_id, build.tags, build.memory_mb) == (built.build_id, list(tags), 128)

    sandbox = Sandbox.create("app:stable", request_timeout=PATIENCE)
    assert sandbox.get_info().template_id == "app"
    pages = Template.list(limit=1)
    [first] = pages.next_items()
    assert (first.names, first.public, first.spawn_count, pages.has_next) == (["app"], False, 1, True)
    assert Template.get_info("app").default_build.build_id == first.build_id == built.build_id
    assert Template.delete("app") and not Template.exists("app:v1")
    with pytest.raises(e2b.TemplateNotFoundException):
        Template.get_info("app")
