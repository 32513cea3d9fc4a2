"""cloud-init's NoCloud files, as settings.

cloud-init itself is not here: most of what it does assumes a system that packages and scripts can change.
"""

from collections.abc import Callable, Iterator

from . import documents
from .documents import Node
from .text import Entry, Mistake, parse

Found = Iterator[Entry | Mistake]


def translate(file: str, text: str) -> list[Found]:
    """Returns the sources that the file holds, with the one that wins first."""
    source = f"NoCloud's {file}"
    if file == "user-data" and not text.lstrip().startswith("#cloud-config"):
        return [parse(text, source)]
    document = documents.load(text, source)
    if isinstance(document, Mistake):
        return [iter([document])]
    return [reader(document) for reader in READERS[file]]


def own_settings(document: Node) -> Found:
    block = document["brood"]
    if block and not block.text:
        yield Mistake(block.place, "write `brood: |`, with the settings as text below it")
    elif block.node:
        yield from parse(block.node.value, block.source, first_line=block.line + 1)


def host_name(node: Node) -> Found:
    if node:
        yield Entry("hostname", node.text.partition(".")[0], node.place)


def cloud_config(document: Node) -> Found:
    yield from host_name(document["hostname"] or document["fqdn"])
    yield from document["ssh_authorized_keys"].entries("ssh_key")
    # The host has no account but root, and another user's key was not meant for that.
    for user in document["users"].items():
        if user["name"].text == "root":
            yield from user["ssh_authorized_keys"].entries("ssh_key")
    yield from document["ntp"]["servers"].entries("time_server")
    yield from document["ntp"]["pools"].entries("time_server")


def meta_data(document: Node) -> Found:
    yield from host_name(document["local-hostname"])
    yield from document["public-keys"].entries("ssh_key")


def network_config(document: Node) -> Found:
    network = document["network"] or document
    version = network["version"]
    if version.text == "1":
        yield from network_version_1(network["config"].items())
    elif version.text == "2":
        yield from network_version_2(network)
    elif network and network["config"].text != "disabled":
        yield Mistake(version.place, "version must be 1 or 2", "address")


def only_one(links: list[Node]) -> Found:
    for link in links[1:]:
        yield Mistake(
            link.place, "only one link can have a static address, so this one is left to DHCP", "address"
        )


def gateways(routes: Node, target: str, via: str) -> Found:
    for route in routes.items():
        if route[target].text in ("default", "0.0.0.0", "0.0.0.0/0", "::", "::/0"):
            yield from route[via].entries("gateway")
        else:
            yield Mistake(route.place, "only a default route is supported", "gateway")


def network_version_1(links: list[Node]) -> Found:
    def static_subnets(link: Node) -> list[Node]:
        return [it for it in link["subnets"].items() if it["type"].text in ("static", "static6")]

    for link in links:
        if link["type"].text == "nameserver":
            yield from link["address"].entries("dns")
    static = [link for link in links if static_subnets(link)]
    yield from only_one(static)
    stacked = [link for kind in ("vlan", "bond") for link in links if link["type"].text == kind]
    if not (static or stacked):
        return
    link = (static or stacked)[0]
    for subnet in static_subnets(link):
        netmask = f"/{subnet['netmask'].text}" if subnet["netmask"] else ""
        yield Entry("address", subnet["address"].text + netmask, subnet["address"].place)
        yield from subnet["gateway"].entries("gateway")
        yield from gateways(subnet["routes"], "network", "gateway")
        yield from subnet["dns_nameservers"].entries("dns")
    yield from link["mtu"].entries("mtu")

    by_name = {it["name"].text: it for it in links}
    if link["type"].text == "vlan":
        yield from link["vlan_id"].entries("vlan")
        link = by_name.get(link["vlan_link"].text, link)
    ports = [link]
    if link["type"].text == "bond":
        yield from link["params"]["bond-mode"].entries("bond")
        ports = [by_name[it.text] for it in link["bond_interfaces"].items() if it.text in by_name]
    for port in ports:
        yield from (port["mac_address"] or port["name"]).entries("port")


def network_version_2(network: Node) -> Found:
    vlans = dict(network["vlans"].pairs())
    bonds = dict(network["bonds"].pairs())
    links = vlans | bonds | dict(network["ethernets"].pairs())
    static = [name for name, link in links.items() if link["addresses"]]
    yield from only_one([links[name] for name in static])
    name = next(iter([*static, *vlans, *bonds]), None)
    if name is None:
        return
    link = links[name]
    yield from link["addresses"].entries("address")
    yield from link["gateway4"].entries("gateway")
    yield from link["gateway6"].entries("gateway")
    yield from gateways(link["routes"], "to", "via")
    yield from link["nameservers"]["addresses"].entries("dns")
    yield from link["mtu"].entries("mtu")

    if name in vlans:
        yield from link["id"].entries("vlan")
        name = link["link"].text
    ports = [name]
    if name in bonds:
        yield from bonds[name]["parameters"]["mode"].entries("bond")
        ports = [it.text for it in bonds[name]["interfaces"].items()]
    for port in ports:
        match = network["ethernets"][port]["match"]
        named = match["macaddress"] or match["name"]
        yield Entry("port", named.text or port, (named or link).place)


# In the order in which they win.
READERS: dict[str, list[Callable[[Node], Found]]] = {
    "user-data": [own_settings, cloud_config],
    "network-config": [network_config],
    "meta-data": [meta_data],
}
