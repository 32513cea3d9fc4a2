//! A fake guest's code interpreter, whose answer the cell's code decides.
//!
//! | code | answer |
//! |---|---|
//! | `lines TEXT` | that text, as all of the body |
//! | `repeat COUNT TEXT` | that text so many times, and then the end of the execution |
//! | `status N` | that status, with a header and a body |
//! | `hang` | one line of output, and then nothing |
//! | any other, or another route | the whole request as the cell's output |

use super::tasks::Stdin;
use serde_json::{Value, json};

const END: &str = "{\"type\": \"end_of_execution\"}\n";

/// Answers once the whole request has arrived.
pub fn answer(stdin: &mut Stdin, output: &mut Vec<u8>) {
    let request = String::from_utf8_lossy(&stdin.bytes).into_owned();
    let Some((head, body)) = request.split_once("\r\n\r\n") else { return };
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    if body.len() < length.map_or(0, |length| length.parse().unwrap()) {
        return;
    }
    stdin.bytes.clear();
    let fields: Value = serde_json::from_str(body).unwrap_or_default();
    let code = fields["code"].as_str().unwrap_or_default();
    let answer = match code.split_once(' ').unwrap_or((code, "")) {
        ("lines", text) => whole("200", text),
        ("repeat", rest) => {
            let (count, text) = rest.split_once(' ').unwrap();
            whole("200", &(text.repeat(count.parse().unwrap()) + END))
        }
        ("status", status) => whole(status, "its own words"),
        ("hang", _) => format!("HTTP/1.1 200 OK\r\ncontent-length: 9999\r\n\r\n{}", printed("on")),
        _ => whole("200", &(printed(&request) + END)),
    };
    output.extend(answer.bytes());
}

fn printed(text: &str) -> String {
    format!("{}\n", json!({ "type": "stdout", "text": text }))
}

fn whole(status: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nlocation: /elsewhere\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
