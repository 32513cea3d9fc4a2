//! Finds circles among the imports between files.

use crate::imports::Import;
use petgraph::algo::astar;
use petgraph::graphmap::DiGraphMap;

type Graph<'a> = DiGraphMap<&'a str, Vec<&'a Import>>;

/// The most imports that a message shows for one step of a circle.
const SHOWN: usize = 8;

/// Describes circles, shortest first. No two share a step, so that a large tangle gives a short list.
pub fn describe(imports: &[Import]) -> Vec<String> {
    let mut graph = Graph::new();
    for import in imports {
        match graph.edge_weight_mut(&import.from, &import.to) {
            Some(known) => known.push(import),
            None => _ = graph.add_edge(&import.from, &import.to, vec![import]),
        }
    }
    let mut messages = Vec::new();
    while let Some(circle) = shortest_circle(&graph) {
        let mut message = format!("these files import in a circle: {}", circle.join(" -> "));
        for step in circle.windows(2) {
            let imports = graph.remove_edge(step[0], step[1]).unwrap();
            for import in imports.iter().take(SHOWN) {
                message += &format!("\n  {import}");
            }
            if imports.len() > SHOWN {
                message += &format!("\n  and {} more", imports.len() - SHOWN);
            }
        }
        messages.push(message);
    }
    messages
}

/// The files of a circle, with the first repeated at the end.
fn shortest_circle<'a>(graph: &Graph<'a>) -> Option<Vec<&'a str>> {
    let circles = graph.all_edges().filter_map(|(from, to, _)| {
        let (_, mut circle) = astar(graph, to, |file| file == from, |_| 1, |_| 0)?;
        circle.insert(0, from);
        Some(circle)
    });
    circles.min_by(|a, b| a.len().cmp(&b.len()).then(a.cmp(b)))
}
