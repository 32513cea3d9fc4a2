//! What it costs to move bytes to and from the disk and the network.

use crate::bench::Bench;
use crate::host::{self, in_namespace, ip};
use crate::latency::TRUE;
use crate::report::{Figure, Row};
use anyhow::{Context, Result};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

const WORKLOADS: &str = include_str!("workloads.py");
const NAMESPACE: &str = "brood-bench";
/// From a range for documentation, which guests take for the internet.
const SERVER: &str = "198.51.100.250";
const ROUNDS: usize = 3;

/// A row for each workload, and a last one named `key` for the worst of them.
fn compare(bench: &Bench, key: &str, workloads: &[&str]) -> Result<Vec<Row>> {
    let measure = |run: &mut dyn FnMut(&[&str]) -> Result<String>| {
        let mut figures = Vec::new();
        for workload in workloads {
            let once = |_| anyhow::Ok(run(&["python3", "-c", WORKLOADS, workload, SERVER])?.trim().parse()?);
            figures.push(Figure::of((0..ROUNDS).map(once).collect::<Result<_>>()?));
            host::rest();
        }
        anyhow::Ok(figures)
    };
    bench.brood.resize(0, 0)?;
    let sandbox = bench.brood.keep(None, TRUE)?;
    let brood = measure(&mut |argv| Ok(sandbox.run(argv)?.0))?;
    drop(sandbox);
    let peer = bench.of_peer(|peer| {
        let mut vm = peer.running(0, TRUE)?;
        measure(&mut |argv| vm.run(argv))
    })?;
    let row = |(index, figure): (usize, Figure)| {
        let peer = peer.as_ref().map(|figures| figures[index].clone());
        Row::new(format!("{key}_{}", workloads[index]), "ns/B", figure).beside(peer)
    };
    let mut rows: Vec<_> = brood.into_iter().enumerate().map(row).collect();
    let badness = |row: &Row| row.ratio().unwrap_or(row.brood.median());
    let mut worst =
        rows.iter().max_by(|a, b| badness(a).total_cmp(&badness(b))).context("no workload")?.clone();
    worst.key = key.into();
    rows.push(worst);
    Ok(rows)
}

pub fn disk(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = compare(bench, "disk", &["write", "read", "random_write", "random_read"])?;
    let worst = rows.pop().context("no rows")?;
    rows.push(worst.within(1.0));
    Ok(rows)
}

/// A namespace behind the host's NAT, as the internet is.
struct World;

impl Drop for World {
    fn drop(&mut self) {
        let _ = ip(&["-force"], &format!("link delete bench0\nnetns delete {NAMESPACE}"));
    }
}

pub fn net(bench: &Bench) -> Result<Vec<Row>> {
    let _world = ip(&[], &format!("netns add {NAMESPACE}")).map(|()| World)?;
    let link = format!("link add bench0 type veth peer name eth0 netns {NAMESPACE}");
    ip(&[], &format!("{link}\naddress add 198.51.100.249/30 dev bench0\nlink set bench0 up"))?;
    ip(&["-n", NAMESPACE], &format!("address add {SERVER}/30 dev eth0\nlink set eth0 up"))?;
    let listener = in_namespace(NAMESPACE, || Ok(TcpListener::bind((SERVER, 9))?))?;
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = serve(client)));
    compare(bench, "net", &["send", "receive"])
}

/// After `r` it sends until the client leaves. After any other byte it takes all that comes, and then hangs up.
fn serve(mut client: TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 20];
    client.read_exact(&mut buffer[..1])?;
    if buffer[0] == b'r' {
        loop {
            client.write_all(&buffer)?;
        }
    }
    while client.read(&mut buffer)? > 0 {}
    Ok(())
}
