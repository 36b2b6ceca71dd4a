"""Commands for the sandbox, the images and the demo."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from specfleet_cli.options import parsers
from specfleet_sandbox import host
from specfleet_sandbox.node.layout import MAX_NODES
from specfleet_sandbox.shell import SandboxError

app = typer.Typer()
sandbox_app = typer.Typer(no_args_is_help=True, help="A real Kubernetes on this machine. Needs Linux and root.")
app.add_typer(sandbox_app, name="sandbox")
node_app = typer.Typer(no_args_is_help=True, help="Add the sandbox's nodes, and make them fail.")
sandbox_app.add_typer(node_app, name="node")
images_app = typer.Typer(no_args_is_help=True, help="Build and publish the images and the chart.")
app.add_typer(images_app, name="images")

Registry = Annotated[str, typer.Option(metavar="HOST/PATH", help="The registry for the images, such as ghcr.io/team.")]
Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[IMAGE]...", help="Any of operator, gateway, runtime-cpu and runtime. Default: all."),
]
Engine = Annotated[
    str | None,
    typer.Option(metavar="PROGRAM", help="The container engine: docker or podman. Default: the sandbox's own builder."),
]
Worker = Annotated[str, typer.Argument(metavar="NODE", help="Any node but the first, such as sandbox-2.")]
Gpus = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="Advertise this many nvidia.com/gpu on a node. No device is behind them."),
]
Disk = Annotated[
    int | None,
    typer.Option(
        metavar="SIZE",
        parser=parsers.size,
        help="Give a node a disk of this size for its pods' emptyDirs, such as 2Gi. Default: the host's disk.",
    ),
]


@contextmanager
def _exit_on_sandbox_error(*, needs_sandbox: bool = True) -> Iterator[None]:
    """Prints the error with no traceback, and exits with 1. With `needs_sandbox`, it first checks the host."""
    try:
        if needs_sandbox:
            host.require()
        yield
    except SandboxError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None


@app.command()
def demo(
    context: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Run in this kubeconfig context instead of the sandbox. The current context is never used.",
        ),
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --context: an existing namespace to run in. Default: default."),
    ] = None,
    registry: Annotated[
        str | None,
        typer.Option(metavar="HOST/PATH", help="With --context: the registry to which the images were pushed."),
    ] = None,
    pull_secret: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With --context: an image pull Secret in that namespace. Repeatable."),
    ] = None,
) -> None:
    """Deploy a model, and watch a stream outlive its pod, K follow the traffic, and a slower revision roll back."""
    if context == "":
        raise typer.BadParameter("it cannot be empty", param_hint="--context")
    if not context and (namespace or registry or pull_secret):
        raise typer.BadParameter("--namespace, --registry and --pull-secret need --context")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The demo then cleans up as it does on Ctrl-C.
    with _exit_on_sandbox_error(needs_sandbox=not context):
        from specfleet_sandbox.cluster import Cluster
        from specfleet_sandbox.demo import cluster_setup, scenario
        from specfleet_sandbox.display import Display

        display = Display()
        if context:
            own_cluster = Cluster(context, namespace or "default")
            setup = cluster_setup.in_cluster(own_cluster, registry, pull_secret or [], display)
        else:
            setup = cluster_setup.in_sandbox(display)
        with setup as cluster:
            scenario.run(cluster, display)


@sandbox_app.command()
def up(
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A model on the hub to download for pods, which have no network. Repeatable."
        ),
    ] = None,
    nodes: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=MAX_NODES, help="Run at least this many nodes. The first has the control plane."
        ),
    ] = 1,
    ipv6: Annotated[bool, typer.Option("--ipv6", help="Give nodes, pods and Services only IPv6 addresses.")] = False,
    gpus: Gpus = None,
    disk: Disk = None,
) -> None:
    """Start the cluster with the chart installed. If it is up, update its images, chart and models, and add nodes."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import sandbox
        from specfleet_sandbox.display import Display

        sandbox.up(model or [], Display(), sandbox.Topology(nodes, ipv6, gpus, disk))
    typer.echo("The sandbox is up. Try `specfleet sandbox exec -- kubectl get specdep`.")
    typer.echo("It runs until `specfleet sandbox down`.")


@sandbox_app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command and its arguments.")],
) -> None:
    """Run one of this machine's commands inside the cluster's network, with kubectl and helm set up."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import sandbox

        cluster = sandbox.connect()
    os.execvpe(cluster.prefix[0], [*cluster.prefix, *command], cluster.env)


@sandbox_app.command()
def down(
    purge: Annotated[bool, typer.Option("--purge", help="Also delete the programs, images and logs.")] = False,
) -> None:
    """Stop the cluster and discard everything that was applied to it."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import sandbox

        sandbox.down(purge=purge)
    typer.echo("The sandbox is down.")


@node_app.command()
def add(gpus: Gpus = None, disk: Disk = None) -> None:
    """Add a node that has the images, wait until it is ready, and print its name."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import nodes

        typer.echo(nodes.add(gpus or 0, disk))


@node_app.command()
def stop(node: Worker) -> None:
    """Stop a node as a power cut would. Its pods get no notice, and their connections are not closed."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import nodes

        nodes.stop(node)


@node_app.command()
def start(node: Worker) -> None:
    """Boot a stopped node, and wait until it is ready."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import nodes

        nodes.start(node)


@node_app.command()
def cut_off(node: Worker) -> None:
    """Drop every packet to and from a node. Its pods go on running."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import nodes

        nodes.cut_off(node)


@node_app.command()
def reconnect(node: Worker) -> None:
    """End a node's cut-off."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import nodes

        nodes.reconnect(node)


@node_app.command()
def remove(node: Worker) -> None:
    """Stop a node as a power cut would, discard its disk, and delete it from the cluster."""
    with _exit_on_sandbox_error():
        from specfleet_sandbox import nodes

        nodes.remove(node)


@images_app.command()
def build(targets: Targets = None, registry: Registry = "localhost", engine: Engine = None) -> None:
    """Build images from the Containerfile, named for the registry."""
    with _exit_on_sandbox_error(needs_sandbox=not engine):
        from specfleet_sandbox import images, publish
        from specfleet_sandbox.display import Display

        publish.build(registry, targets or list(images.TARGETS), engine, Display())


@images_app.command()
def push(registry: Registry, targets: Targets = None, engine: Engine = None) -> None:
    """Push the built images, and the chart as oci://REGISTRY/charts/specfleet. Log in to the registry first."""
    with _exit_on_sandbox_error(needs_sandbox=not engine):
        from specfleet_sandbox import images, publish
        from specfleet_sandbox.display import Display

        publish.push(registry, targets or list(images.TARGETS), engine, Display())
