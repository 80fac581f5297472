use super::*;

fn with(name: &str, value: &str) -> Result<Config> {
    Config::default().with(&Variables(|asked: &str| (asked == name).then(|| value.to_owned())))
}

#[test]
fn variables_are_read_as_people_type_them() {
    for text in ["2s", " 2 s ", "2S", "2000ms", "2sec"] {
        assert_eq!(with("GIN_TIMEOUT", text).unwrap().timeout, Duration::from_secs(2), "{text}");
    }
    assert_eq!(with("GIN_TIMEOUT", "1.5s").unwrap().timeout, Duration::from_millis(1500));
    assert_eq!(with("GIN_RING_DEPTH", "4 k").unwrap().ring_depth, 4096);
    assert_eq!(with("GIN_TRANSPORT", "Verbs\r").unwrap().transport, Transport::Verbs);
    assert!(with("GIN_PROXY_SPIN", "ON").unwrap().proxy_spin);
    assert_eq!(with("GIN_CONTEXTS", "").unwrap().contexts, 4);
}

#[test]
fn a_bad_value_names_its_variable_and_what_it_takes() {
    for (name, value, takes) in [
        ("GIN_TIMEOUT", "30", "with its unit"),
        ("GIN_TIMEOUT", "0s", "1ms to"),
        ("GIN_BACKEND", "rocm", "cpu or cuda"),
        ("GIN_CONTEXTS", "0", "1 to 256"),
        ("GIN_SIGNALS", "-1", "whole number"),
        ("GIN_RING_DEPTH", "1000", "power of two"),
        ("GIN_IB_GID_INDEX", "256", "0 to 255"),
        ("GIN_PRETEND_NODE_SIZE", "0", "1 to"),
        ("GIN_TCP_SOCKETS", "17", "1 to 16"),
        ("GIN_IB_SL", "16", "0 to 15"),
        ("GIN_IB_PKEY", "0", "not an index"),
        ("GIN_IB_PKEY", "ffff", "such as 0x8001"),
        ("GIN_IB_PKEY", "0x10000", "16-bit"),
        ("GIN_PROXY_CPUS", "7-4", "such as 2,4-7"),
        ("GIN_PROXY_CPUS", "0-99999999999", "cores below"),
        ("NCCL_IB_TC", "256", "0 to 255"),
        ("NCCL_IB_GID_INDEX", "three", "-1 to 255"),
        ("NCCL_IB_RETRY_CNT", "-1", "0 to 7"),
    ] {
        let message = with(name, value).unwrap_err().to_string();
        assert!(message.starts_with(name) && message.contains(takes), "{message}");
    }
}

fn over(config: Config, variables: &[(&str, &str)]) -> Config {
    let find = |asked: &str| variables.iter().find(|(name, _)| *name == asked);
    config.with(&Variables(|asked: &str| find(asked).map(|(_, value)| value.to_string()))).unwrap()
}

#[test]
fn network_settings_are_read_as_people_type_them() {
    assert_eq!(with("GIN_TRANSPORT", "TCP").unwrap().transport, Transport::Tcp);
    assert!(!with("GIN_ALLOW_FALLBACK", "No").unwrap().allow_fallback);
    assert_eq!(with("GIN_MAX_MESSAGE", "2 MiB").unwrap().max_message, 2_097_152);
    assert_eq!(with("GIN_IB_PKEY", "0X7FFF").unwrap().ib_pkey, Some(32_767));
    assert_eq!(with("GIN_IB_TC", "0x68").unwrap().ib_tc, 104);
    assert_eq!(with("GIN_PROXY_CPUS", "None").unwrap().proxy_cpus, ProxyCpus::Unpinned);
    for text in ["2,4-6", "2, 4 - 6,", "2 4 5 6"] {
        let cpus = with("GIN_PROXY_CPUS", text).unwrap().proxy_cpus;
        assert_eq!(cpus, ProxyCpus::List(vec![2, 4, 5, 6]), "{text}");
    }
}

#[test]
fn nccls_variables_come_after_ours_and_after_the_programs_choices() {
    let nccl = [("NCCL_IB_TIMEOUT", "22"), ("NCCL_IB_HCA", "mlx5"), ("NCCL_IB_DISABLE", "1")];
    let seen = |config: Config| {
        (config.ib_timeout, config.ib_disable, config.source_of("GIN_IB_HCA"), config.ib_hca)
    };
    let inherited = over(Config::default(), &nccl);
    assert_eq!(seen(inherited.clone()), (22, true, "NCCL_IB_HCA", Some("mlx5".into())));

    // A choice counts even if it is the default.
    let expected = (18, false, "GIN_IB_HCA", Some("rxe".into()));
    let choose = |config: Config| config.ib_timeout(18).ib_hca("rxe").ib_disable(false);
    assert_eq!(seen(over(choose(Config::default()), &nccl)), expected);
    assert_eq!(seen(choose(inherited)), expected);
    let ours = [("GIN_IB_TIMEOUT", "18"), ("GIN_IB_HCA", "rxe"), ("GIN_IB_DISABLE", "0")];
    assert_eq!(seen(over(Config::default(), &[nccl, ours].concat())), expected);

    let overruled = [("GIN_IB_GID_INDEX", "auto"), ("NCCL_IB_GID_INDEX", "nonsense")];
    assert_eq!(over(Config::default(), &overruled).ib_gid_index, None);
}

#[test]
fn nccls_variables_keep_nccls_meanings() {
    assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().ib_gid_index, None);
    assert_eq!(with("NCCL_IB_GID_INDEX", "3").unwrap().ib_gid_index, Some(3));
    assert_eq!(with("NCCL_IB_TC", "-1").unwrap().ib_tc, 0);
    assert_eq!(with("NCCL_IB_TC", "0x6A").unwrap().ib_tc, 106);
    assert_eq!(with("NCCL_IB_SL", "010").unwrap().ib_sl, 8);
    assert_eq!(with("NCCL_IB_TIMEOUT", "0").unwrap().ib_timeout, 0);
    assert_eq!(with("NCCL_IB_TIMEOUT", "32").unwrap().ib_timeout, 0);
    assert_eq!(with("NCCL_IB_RETRY_CNT", "13").unwrap().ib_retries, 7);
    let partition = with("NCCL_IB_PKEY", "1").unwrap();
    assert_eq!((partition.ib_pkey, partition.ib_pkey_index), (None, Some(1)));
}

#[test]
fn a_missing_interface_is_blamed_on_the_variable_that_named_it() {
    for name in ["GIN_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] {
        let error =
            crate::interface::address(&with(name, "=absent0").unwrap(), &Default::default())
                .unwrap_err();
        assert!(error.to_string().starts_with(&format!("{name} is `=absent0`")), "{error}");
    }
}

#[test]
fn every_variable_is_known_and_in_the_reference() {
    let asked = std::cell::RefCell::new(Vec::new());
    let record = |name: &str| {
        asked.borrow_mut().push(name.to_owned());
        None
    };
    Config::default().with(&Variables(record)).unwrap();
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
    let page = std::fs::read_to_string(page).unwrap();
    for name in asked.borrow().iter().map(String::as_str).chain(known::VARIABLES.iter().copied()) {
        assert!(name.starts_with("NCCL_") || known::VARIABLES.contains(&name), "{name} is unknown");
        assert!(page.contains(&format!("`{name}`")), "{name} is not in docs/configuration.md");
    }
}
