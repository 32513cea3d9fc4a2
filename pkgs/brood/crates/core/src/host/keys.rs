//! API keys, and who a request comes from.
//!
//! A key is 160 random bits, so a plain SHA-256 is as hard to reverse as the key is to guess.

use crate::clock;
use crate::error::{Error, Result};
use crate::refuse;
use crate::state::db::Db;
use crate::state::names::owner_of;
use crate::support::{lock, random_hex};
use brood_api::limits::{self, MAX_KEYS};
use brood_api::{ApiKey, CreateKey, Quotas};
use brood_config::Config;
use sha2::{Digest, Sha256};
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{Semaphore, SetOnce};

/// How many of one key's requests may be waiting for their answers to begin.
pub const MAX_REQUESTS: usize = 4096;
/// How many connections one key may have. It is half of the host's limit.
pub const MAX_CONNECTIONS: usize = 4096;
/// How much memory one key's clients may take with large answers that they have yet to read, and large messages.
pub const MAX_UNREAD_KIB: usize = 256 << 10;

/// An API key that is in force, with what its requests are using.
pub struct ActiveKey {
    pub about: ApiKey,
    /// It differs between this and any other key of its name.
    pub salt: String,
    pub revoked: Arc<SetOnce<()>>,
    /// What is left of `MAX_UNREAD_KIB`.
    pub unread_room: Arc<Semaphore>,
    /// What is left of `MAX_REQUESTS`.
    pub requests: Arc<Semaphore>,
    /// What is left of `MAX_CONNECTIONS`.
    pub connections: Arc<Semaphore>,
}

impl ActiveKey {
    fn new(about: ApiKey, hash: &str) -> Self {
        let salt = if about.declared { hash.into() } else { about.created_at.clone() };
        Self {
            about,
            salt,
            revoked: Arc::default(),
            unread_room: Semaphore::new(MAX_UNREAD_KIB).into(),
            requests: Semaphore::new(MAX_REQUESTS).into(),
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
        }
    }
}

#[derive(Clone)]
pub enum Caller {
    /// A client on a unix socket, which the socket's mode guards.
    Local,
    Key(Arc<ActiveKey>),
}

impl Caller {
    /// Returns the key's name, if it is a key that sees only what is its own.
    pub fn tenant(&self) -> Option<&str> {
        match self {
            Self::Key(key) if !key.about.admin => Some(&key.about.name),
            _ => None,
        }
    }

    /// Returns a text that sets a tenant apart from all others, also from earlier keys of its name.
    pub fn scope(&self) -> Option<String> {
        match self {
            Self::Key(key) if !key.about.admin => Some(format!("{} {}", key.about.name, key.salt)),
            _ => None,
        }
    }

    pub fn is_admin(&self) -> bool {
        self.tenant().is_none()
    }

    pub fn owner(&self) -> Option<String> {
        if let Self::Key(key) = self { Some(key.about.name.clone()) } else { None }
    }

    pub fn sees(&self, owner: Option<&str>) -> bool {
        self.is_admin() || self.tenant() == owner
    }

    /// Returns the host's name for one of the caller's own templates or volumes.
    pub fn qualify(&self, name: &str) -> String {
        match self.tenant() {
            Some(tenant) if owner_of(name) != Some(tenant) => format!("{name}@{tenant}"),
            _ => name.into(),
        }
    }

    pub async fn revoked(&self) {
        match self {
            Self::Key(key) => _ = key.revoked.wait().await,
            Self::Local => std::future::pending().await,
        }
    }
}

/// The keys that are in force. [`crate::upkeep::owners`] decides who may have a name, and makes changes take turns.
pub struct Keys {
    by_hash: Mutex<HashMap<String, Arc<ActiveKey>>>,
    /// The names of declared keys that are not in force.
    withheld: Mutex<BTreeSet<String>>,
    /// Each change holds this lock, which keeps the map and the database in step.
    pub writing: tokio::sync::Mutex<()>,
    db: Db,
}

fn hash(secret: &[u8]) -> String {
    hex::encode(Sha256::digest(secret))
}

/// Makes a secret in the form that older E2B SDKs insist on.
fn new_secret() -> String {
    format!("e2b_{}", random_hex::<20>())
}

impl Keys {
    /// No key is in force until [`Self::declare`].
    pub fn new(db: Db) -> Self {
        Self { by_hash: Mutex::default(), withheld: Mutex::default(), writing: Default::default(), db }
    }

    /// Puts the configuration's keys in force, with the stored ones in `wanted`. A declared key hides a stored one of
    /// its name, unless it is withheld.
    pub fn declare(&self, config: &Config, mut wanted: Vec<(String, ApiKey)>, withheld: BTreeSet<String>) {
        wanted.retain(|(_, about)| !config.keys.contains_key(&about.name) || withheld.contains(&about.name));
        for (name, key) in config.keys.iter().filter(|(name, _)| !withheld.contains(*name)) {
            let about = ApiKey {
                name: name.clone(),
                admin: key.admin,
                quotas: key.quotas,
                created_at: "1970-01-01T00:00:00.000Z".into(),
                declared: true,
                secret: None,
            };
            wanted.push((key.sha256.clone(), about));
        }
        *lock(&self.withheld) = withheld;
        let by_hash = &mut *lock(&self.by_hash);
        let mut old = std::mem::take(by_hash);
        for (hash, about) in wanted {
            let mut key = ActiveKey::new(about, &hash);
            // With other quotas it is still the same key, whose connections go on.
            let is_same = |before: &Arc<ActiveKey>| {
                before.about.name == key.about.name && before.about.admin == key.about.admin
            };
            if old.get(&hash).is_some_and(is_same)
                && let Some(before) = old.remove(&hash)
            {
                key.revoked = before.revoked.clone();
                key.unread_room = before.unread_room.clone();
                key.requests = before.requests.clone();
                key.connections = before.connections.clone();
            }
            by_hash.insert(hash, key.into());
        }
        for key in old.values() {
            let _ = key.revoked.set(());
        }
    }

    pub fn problems(&self) -> Vec<String> {
        let problem = |name| {
            format!(
                "the key {name}: an earlier key of this name has left things; remove them, or set take_over"
            )
        };
        lock(&self.withheld).iter().map(problem).collect()
    }

    /// Lists each key that is in force, after its hash.
    pub fn with_hashes(&self) -> Vec<(String, ApiKey)> {
        lock(&self.by_hash).iter().map(|(hash, key)| (hash.clone(), key.about.clone())).collect()
    }

    pub fn authenticate(&self, secret: &[u8]) -> Option<Arc<ActiveKey>> {
        lock(&self.by_hash).get(&hash(secret)).cloned()
    }

    pub fn named(&self, name: &str) -> Option<Arc<ActiveKey>> {
        lock(&self.by_hash).values().find(|key| key.about.name == name).cloned()
    }

    pub fn quotas(&self, name: &str) -> Option<Quotas> {
        self.named(name).filter(|key| !key.about.admin).map(|key| key.about.quotas)
    }

    pub fn list(&self) -> Vec<ApiKey> {
        let mut all: Vec<_> = lock(&self.by_hash).values().map(|key| key.about.clone()).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn check_free(&self, name: &str) -> Result<()> {
        limits::name("key", name).map_err(Error::bad_request)?;
        if self.named(name).is_some() {
            refuse!(
                Conflict,
                "there is a key {name} already; `brood key rotate {name}` gives it a new secret"
            );
        }
        if lock(&self.by_hash).len() >= MAX_KEYS {
            refuse!(AtCapacity, "this host has its limit of {MAX_KEYS} keys");
        }
        Ok(())
    }

    pub async fn create(&self, CreateKey { name, admin, quotas, .. }: CreateKey) -> Result<ApiKey> {
        let secret = new_secret();
        let created_at = clock::timestamp(Duration::ZERO);
        let about = ApiKey { name, admin, quotas, created_at, declared: false, secret: None };
        self.add(hash(secret.as_bytes()), about.clone()).await?;
        Ok(ApiKey { secret: Some(secret), ..about })
    }

    pub async fn add(&self, hash: String, about: ApiKey) -> Result<()> {
        self.check_free(&about.name)?;
        self.db.put_key(hash.clone(), &about).await?;
        let key = ActiveKey::new(about, &hash);
        lock(&self.by_hash).insert(hash, key.into());
        Ok(())
    }

    fn stored(&self, name: &str) -> Result<Arc<ActiveKey>> {
        let Some(key) = self.named(name) else {
            refuse!(NotFound, "there is no key {name:?}; `brood key ls` lists them");
        };
        if key.about.declared {
            refuse!(Declared, "the key {name} is declared in the configuration; change it there");
        }
        Ok(key)
    }

    /// Gives a key a new secret. The old one ends as a revoked one does, with its connections and tokens.
    pub async fn rotate(&self, name: &str) -> Result<ApiKey> {
        let old = self.stored(name)?;
        let secret = new_secret();
        let hash = hash(secret.as_bytes());
        let about = ApiKey { created_at: clock::timestamp(Duration::ZERO), ..old.about.clone() };
        self.db.rotate_key(name.into(), hash.clone(), about.created_at.clone()).await?;
        self.end(&old);
        let key = ActiveKey::new(about.clone(), &hash);
        lock(&self.by_hash).insert(hash, key.into());
        Ok(ApiKey { secret: Some(secret), ..about })
    }

    /// Ends a key. What it made stays.
    pub async fn revoke(&self, name: &str) -> Result<()> {
        let key = self.stored(name)?;
        self.db.delete_key(name.into()).await?;
        self.end(&key);
        Ok(())
    }

    fn end(&self, key: &ActiveKey) {
        lock(&self.by_hash).retain(|_, other| other.about.name != key.about.name);
        let _ = key.revoked.set(());
    }
}

#[test]
fn a_tenant_cannot_spell_what_is_anothers() {
    use crate::state::names::check_name;

    let about = ApiKey {
        name: "ann".into(),
        admin: false,
        quotas: Quotas::default(),
        created_at: String::new(),
        declared: false,
        secret: None,
    };
    let ann = Caller::Key(ActiveKey::new(about, "").into());
    assert_eq!(["v", "v@ann"].map(|name| ann.qualify(name)), ["v@ann"; 2]);
    for name in ["v@bob", "v@bob@ann", "v@ann@bob", "@ann", "../v", ""] {
        assert!(check_name("volume", &ann.qualify(name)).is_err(), "{name}");
    }
}
