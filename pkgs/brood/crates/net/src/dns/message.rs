//! DNS messages. What goes upstream is built anew from the one question that the policy judged, so nothing else
//! in a guest's packet leaves the host.

use super::question::MAX_ADDRESSES;
use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use std::net::Ipv4Addr;

/// It fits any path without fragments.
pub const MAX_UDP_ANSWER: u16 = 1232;
const HEADER: usize = 12;
const IS_ANSWER: u8 = 0x80;
const IS_TRUNCATED: u8 = 0x02;
/// For a guest that does not say.
const PLAIN_UDP_ANSWER: u16 = 512;
/// An A record whose name points to the question's.
const ADDRESS_RECORD: usize = 16;
/// In seconds. Members come and go, and come back from a pause at another address.
const ALIAS_TTL: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

#[derive(Debug)]
pub struct Query {
    id: u16,
    question: Question<'static>,
    /// In lower case, with no final dot.
    pub name: String,
    /// How much the guest takes over UDP, if it says.
    udp_size: Option<u16>,
}

pub struct Answer {
    /// Ready for the guest.
    pub bytes: Vec<u8>,
    pub addresses: Vec<Ipv4Addr>,
}

impl Answer {
    /// Whether it says nothing about the name, so that another server might do better.
    pub fn is_failure(&self) -> bool {
        ![RCODE::NoError, RCODE::NameError].contains(&u16::from(self.bytes[3] & 0xf).into())
    }
}

impl Query {
    /// The error is the answer to a bad query, if it deserves one.
    pub fn parse(bytes: &[u8]) -> Result<Self, Option<Vec<u8>>> {
        let header = bytes.first_chunk::<HEADER>().filter(|it| it[2] & IS_ANSWER == 0).ok_or(None)?;
        let id = u16::from_be_bytes([header[0], header[1]]);
        let complaint = |code| reply(id, code).build_bytes_vec().ok();
        // One question, and at most one record for EDNS. The parser would allocate for any count.
        if !matches!(header[4..], [0, 1, 0, 0, 0, 0, 0, 0 | 1]) {
            return Err(complaint(RCODE::FormatError));
        }
        let mut packet = Packet::parse(bytes).map_err(|_| complaint(RCODE::FormatError))?;
        let Question { qname, qtype, qclass, .. } = packet.questions.remove(0);
        let is_lookup =
            packet.opcode() == OPCODE::StandardQuery && !matches!(qtype, QTYPE::AXFR | QTYPE::IXFR);
        if !is_lookup || qclass != QCLASS::CLASS(CLASS::IN) {
            return Err(complaint(RCODE::NotImplemented));
        }
        // With a dot inside a label, the policy would judge another name than the server sees.
        if !qname.as_bytes().flatten().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(c)) {
            return Err(complaint(RCODE::Refused));
        }
        Ok(Self {
            id,
            name: qname.to_string().to_ascii_lowercase(),
            question: Question::new(qname.into_owned(), qtype, qclass, false),
            udp_size: packet.opt().map(|opt| opt.udp_packet_size.clamp(PLAIN_UDP_ANSWER, MAX_UDP_ANSWER)),
        })
    }

    pub fn is_for_ipv6(&self) -> bool {
        self.question.qtype == QTYPE::TYPE(TYPE::AAAA)
    }

    pub fn empty_answer(&self, code: RCODE) -> Option<Vec<u8>> {
        self.finish(reply(self.id, code))
    }

    /// For a name that has these addresses, and no other record.
    pub fn answer_with(&self, mut addresses: Vec<Ipv4Addr>, transport: Transport) -> Option<Vec<u8>> {
        let empty = self.empty_answer(RCODE::NoError)?;
        if self.question.qtype != QTYPE::TYPE(TYPE::A) {
            return Some(empty);
        }
        // Most programs take the first, so this spreads them.
        let first = usize::from(self.id).checked_rem(addresses.len())?;
        addresses.rotate_left(first);
        let size = match transport {
            Transport::Udp => self.udp_size.unwrap_or(PLAIN_UDP_ANSWER),
            Transport::Tcp => u16::MAX,
        };
        let room = (usize::from(size) - empty.len()) / ADDRESS_RECORD;
        let mut packet = reply(self.id, RCODE::NoError);
        if addresses.len() > room {
            packet.set_flags(PacketFlag::TRUNCATION);
        }
        packet.answers.extend(addresses.into_iter().take(room).map(|address| {
            ResourceRecord::new(self.question.qname.clone(), CLASS::IN, ALIAS_TTL, RData::A(address.into()))
        }));
        self.finish(packet)
    }

    pub fn for_upstream(&self, id: u16) -> Option<Vec<u8>> {
        let mut packet = Packet::new_query(id);
        packet.set_flags(PacketFlag::RECURSION_DESIRED);
        self.finish(packet)
    }

    fn finish(&self, mut packet: Packet) -> Option<Vec<u8>> {
        packet.questions.push(self.question.clone());
        *packet.opt_mut() =
            self.udp_size.map(|udp_packet_size| OPT { udp_packet_size, version: 0, opt_codes: Vec::new() });
        packet.build_bytes_vec_compressed().ok()
    }

    /// None unless `bytes` answer what `for_upstream(id)` asked.
    pub fn accept(&self, id: u16, bytes: &[u8]) -> Option<Answer> {
        let name_length: usize = self.question.qname.as_bytes().map(|label| 1 + label.len()).sum();
        let asked = self.for_upstream(id)?;
        let question = HEADER..HEADER + name_length + 5;
        let is_ours = bytes.get(question.clone())?.eq_ignore_ascii_case(&asked[question])
            && (&bytes[..2], bytes[2] & IS_ANSWER, &bytes[4..6]) == (&asked[..2], IS_ANSWER, &[0, 1]);
        if !is_ours {
            return None;
        }
        let mut addresses = Vec::new();
        // Other answers pass unparsed, so they may hold records that the parser does not know.
        if self.question.qtype == QTYPE::TYPE(TYPE::A) && bytes[2] & IS_TRUNCATED == 0 {
            let records = Packet::parse(bytes).ok()?.answers.into_iter();
            let address =
                |data| if let RData::A(it) = data { Some(Ipv4Addr::from(it.address)) } else { None };
            addresses.extend(records.filter_map(|record| address(record.rdata)).take(MAX_ADDRESSES));
        }
        Some(Answer { bytes: [&self.id.to_be_bytes(), &bytes[2..]].concat(), addresses })
    }
}

fn reply(id: u16, code: RCODE) -> Packet<'static> {
    let mut packet = Packet::new_reply(id);
    packet.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    *packet.rcode_mut() = code;
    packet
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_tape::property;

    const QUESTION: &[u8] = b"\x03wWw\x07example\x04test\0\0\x01\0\x01";
    /// EDNS, with an option that holds `secret`.
    const OPTIONS: &[u8] = b"\0\0\x29\x10\0\0\0\0\0\0\x0a\xfd\xe9\0\x06secret";

    fn query() -> Vec<u8> {
        [b"id\x01\0\0\x01\0\0\0\0\0\x01", QUESTION, OPTIONS].concat()
    }

    /// An alias, its address, and another address among the additional records.
    fn answer() -> Vec<u8> {
        let alias = b"\xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x02\xc0\x10";
        let address = |last| [&b"\xc0\x10\0\x01\0\x01\0\0\0\x3c\0\x04"[..], &[203, 0, 113, last]].concat();
        [b"\0\x07\x81\x80\0\x01\0\x02\0\0\0\x01", QUESTION, alias, &address(1), &address(2)].concat()
    }

    #[test]
    fn an_answer_gets_the_guests_id_and_yields_its_addresses() {
        let query = Query::parse(&query()).unwrap();
        let accepted = query.accept(7, &answer()).unwrap();
        assert_eq!(query.name, "www.example.test");
        assert_eq!(accepted.bytes, [b"id", &answer()[2..]].concat());
        assert_eq!(accepted.addresses, [Ipv4Addr::new(203, 0, 113, 1)]);
        assert!(query.accept(8, &answer()).is_none());
    }

    #[test]
    fn the_addresses_of_an_alias_are_cut_to_what_the_guest_takes() {
        let addresses = Vec::from_iter((0..=255).map(|last| Ipv4Addr::new(198, 18, 1, last)));
        let plain = |kind| [&b"id\x01\0\0\x01\0\0\0\0\0\0\x02Db\0\0"[..], &[kind, 0, 1]].concat();
        for (query, transport, size, count, is_cut) in [
            (plain(1), Transport::Udp, 500, 30, true),
            (query(), Transport::Udp, 1229, 74, true),
            (plain(1), Transport::Tcp, 4116, 256, false),
            (plain(28), Transport::Udp, 20, 0, false),
            (plain(15), Transport::Udp, 20, 0, false),
        ] {
            let bytes = Query::parse(&query).unwrap().answer_with(addresses.clone(), transport).unwrap();
            let packet = Packet::parse(&bytes).unwrap();
            assert_eq!((bytes.len(), packet.answers.len(), packet.rcode()), (size, count, RCODE::NoError));
            assert_eq!(packet.has_flags(PacketFlag::TRUNCATION), is_cut);
        }
    }

    #[test]
    fn a_second_question_and_a_dot_in_a_label_are_refused() {
        let code = |parts: &[&[u8]]| Query::parse(&parts.concat()).unwrap_err().unwrap()[3] & 0xf;
        assert_eq!(code(&[b"id\x01\0\0\x02\0\0\0\0\0\0", QUESTION, QUESTION]), 1);
        assert_eq!(code(&[b"id\x01\0\0\x01\0\0\0\0\0\0\x09a.example\x04test\0\0\x01\0\x01"]), 5);
    }

    #[test]
    fn nothing_leaves_but_the_name_that_was_judged_and_a_type() {
        property(20_000, |tape| {
            let bytes = tape.damage(query(), &["\x01a", ".", "\0", "A"]);
            let query = match Query::parse(&bytes) {
                Ok(query) => query,
                Err(complaint) => {
                    assert!(complaint.is_none_or(|it| it.len() == HEADER && it[..2] == bytes[..2]));
                    return false;
                }
            };
            let mut expected = b"\0\x07\x01\0\0\x01\0\0\0\0\0".to_vec();
            expected.push(query.udp_size.is_some().into());
            for label in query.name.split_terminator('.') {
                expected.push(label.len().try_into().unwrap());
                expected.extend(label.bytes());
            }
            expected.extend([&[0], &u16::from(query.question.qtype).to_be_bytes()[..], &[0, 1]].concat());
            if let Some(size) = query.udp_size {
                expected.extend([&[0, 0, 41], &size.to_be_bytes()[..], &[0; 6]].concat());
            }
            assert!(query.for_upstream(7).unwrap().eq_ignore_ascii_case(&expected));
            assert!(Packet::parse(&query.empty_answer(RCODE::NameError).unwrap()).is_ok());
            true
        });
    }

    #[test]
    fn a_damaged_answer_is_ignored_or_still_answers_the_question() {
        property(20_000, |tape| {
            let bytes = tape.damage(answer(), &[]);
            let Some(accepted) = Query::parse(&query()).unwrap().accept(7, &bytes) else { return false };
            assert!(accepted.bytes[HEADER..][..QUESTION.len()].eq_ignore_ascii_case(QUESTION));
            assert!(accepted.addresses.iter().all(|it| bytes.windows(4).any(|bytes| bytes == it.octets())));
            true
        });
    }
}
