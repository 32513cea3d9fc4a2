//! What is known of one guest, and the file that keeps it across a restart.

use crate::layout::Slot;
use crate::private::Membership;
use crate::reach::Reach;
use anyhow::{Context, Result};
use brood_api::Network;
use brood_api::policy::Policy;
use brood_wire::net::{Learned, MAX_PACKET};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::Path;

const MAX_LEARNED: usize = 1024;

/// The name of a key. `None` is the host's own: the unix socket's sandboxes, and guests that nobody has claimed.
pub type Owner = Option<String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "GuestFile", into = "GuestFile")]
pub struct Guest {
    pub id: String,
    /// When it got its tap, in nanoseconds since boot. This tells it from others of the same slot or id.
    pub since: i64,
    network: Network,
    policy: Policy,
    /// The latest is last.
    learned: Vec<Learned>,
    /// `State` changes it, along with its index.
    pub membership: Option<Membership>,
    /// The key whose share of conntrack, and whose turns in the filter, it uses.
    pub owner: Owner,
}

#[derive(Serialize, Deserialize)]
struct GuestFile {
    id: String,
    since: i64,
    network: Network,
    learned: Vec<Learned>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    membership: Option<Membership>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
}

impl TryFrom<GuestFile> for Guest {
    type Error = String;

    fn try_from(
        GuestFile { id, since, network, learned, membership, owner }: GuestFile,
    ) -> Result<Self, String> {
        Ok(Self { id, since, policy: Policy::parse(&network)?, network, learned, membership, owner })
    }
}

impl From<Guest> for GuestFile {
    fn from(Guest { id, since, network, learned, membership, owner, .. }: Guest) -> Self {
        Self { id, since, network, learned, membership, owner }
    }
}

impl Guest {
    pub fn new(id: String) -> Self {
        Self::with(id, Network::default())
    }

    /// For a tap that is in use, but whose file is lost. Its policy may have been strict.
    pub fn unknown() -> Self {
        Self::with(String::new(), Network { enabled: false, ..Network::default() })
    }

    fn with(id: String, network: Network) -> Self {
        let now = clock_gettime(ClockId::Monotonic);
        let since = now.tv_sec * 1_000_000_000 + now.tv_nsec;
        let record = GuestFile { id, since, network, learned: Vec::new(), membership: None, owner: None };
        record.try_into().expect("it has no lists or limits")
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn set_network(&mut self, network: Network) -> Result<(), String> {
        self.policy = Policy::parse(&network)?;
        self.network = network;
        Ok(())
    }

    pub fn reach(&self) -> Reach {
        Reach::new(&self.policy, &self.learned)
    }

    /// Says whether it is news.
    pub fn learn(&mut self, name: &str, address: Ipv4Addr) -> bool {
        let known = self.learned.iter().position(|it| it.address == address && it.name == name);
        if let Some(at) = known {
            self.learned.remove(at);
        } else if self.learned.len() >= MAX_LEARNED {
            // Or a guest could open a denied name's address by resolving many others.
            let oldest = self.learned.iter().position(|it| !self.policy.deny.has_name(&it.name));
            let Some(at) = oldest else { return false };
            self.learned.remove(at);
        }
        self.learned.push(Learned { name: name.to_owned(), address });
        known.is_none()
    }

    /// As many as fit a packet: first those that its policy names, and then the latest.
    pub fn names(&self) -> Vec<Learned> {
        let mut names = self.learned.clone();
        let mut room = MAX_PACKET - 1024;
        names.sort_by_key(|it| self.policy.allow.has_name(&it.name) || self.policy.deny.has_name(&it.name));
        let cut = names.iter().rposition(|it| {
            room = room.saturating_sub(it.name.len() + 8);
            room == 0
        });
        names.split_off(cut.map_or(0, |at| at + 1))
    }

    pub fn save(&self, folder: &Path, slot: Slot) -> Result<()> {
        let path = folder.join(slot.name());
        let new = path.with_extension("new");
        std::fs::write(&new, serde_json::to_vec(self)?)
            .and_then(|()| std::fs::rename(&new, &path))
            .with_context(|| format!("cannot write {}; is /run full?", path.display()))
    }

    pub fn load(folder: &Path, slot: Slot) -> Result<Self> {
        let path = folder.join(slot.name());
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn remove(folder: &Path, slot: Slot) -> Result<()> {
        let path = folder.join(slot.name());
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

    fn flood(guest: &mut Guest) {
        for index in 0..2 * MAX_LEARNED {
            assert!(guest.learn(&format!("{index}.b.test"), Ipv4Addr::new(198, 51, 100, 1)));
        }
        assert_eq!(guest.learned.len(), MAX_LEARNED);
    }

    #[test]
    fn the_oldest_address_is_forgotten_unless_its_name_is_denied() {
        let names = vec!["a.test".to_owned()];
        let allowing = Network { allow: names.clone(), ..Network::default() };
        for (network, at_first) in [(allowing, true), (Network { deny: names, ..Network::default() }, false)]
        {
            let mut guest = Guest::new("a".into());
            assert_eq!([(); 2].map(|()| guest.learn("a.test", ADDRESS)), [true, false]);
            guest.set_network(network).unwrap();
            assert_eq!(guest.reach().contains(ADDRESS), at_first);
            flood(&mut guest);
            assert!(!guest.reach().contains(ADDRESS));
        }
    }

    #[test]
    fn a_guest_comes_back_from_its_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut guest = Guest::new("a".into());
        guest.set_network(Network { allow: vec!["a.test".into()], ..Network::default() }).unwrap();
        guest.learn("a.test", ADDRESS);
        guest.membership = Some(Membership::new("x".into(), vec!["db".into()]).unwrap());
        guest.owner = Some("ann".into());
        guest.save(folder.path(), Slot(3)).unwrap();
        assert_eq!(Guest::load(folder.path(), Slot(3)).unwrap(), guest);
        Guest::remove(folder.path(), Slot(3)).unwrap();
        assert!(Guest::load(folder.path(), Slot(3)).is_err());
    }

    #[test]
    fn a_file_from_before_private_networks_is_read() {
        let file = r#"{"id":"a","since":1,"network":{"enabled":false},"learned":[]}"#;
        let guest: Guest = serde_json::from_str(file).unwrap();
        assert_eq!((guest.policy.enabled, guest.membership), (false, None));
    }
}
